import subprocess
import sys

from running import ENVIRONMENT, wait_until

MODULE_SOURCE = """
import sys, time
from pathlib import Path
from numba.core.caching import IndexDataCacheFile
from cpift.utils.numba_cache import cached_kernel

@cached_kernel()
def answer():
    return ANSWER

if sys.argv[1:]:
    save = IndexDataCacheFile._save_data
    IndexDataCacheFile._save_data = lambda *args: (Path(sys.argv[1]).touch(), time.sleep(2), save(*args))
print(answer())
"""


def test_stale_kernel_is_not_loaded_while_another_process_saves_the_new_one(tmp_path):
    module, saving_marker = tmp_path / "module.py", tmp_path / "saving"

    def start_process(*arguments):
        return subprocess.Popen(
            [sys.executable, module, *arguments], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
        )

    module.write_text(MODULE_SOURCE.replace("ANSWER", "1"))
    assert start_process().communicate()[0] == "1\n"
    module.write_text(MODULE_SOURCE.replace("ANSWER", "22"))
    first = start_process(saving_marker)
    wait_until(saving_marker.exists)
    assert [job.communicate()[0] for job in (start_process(), first)] == ["22\n", "22\n"]
