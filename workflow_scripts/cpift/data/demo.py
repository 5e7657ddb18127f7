"""Generates the demo's synthetic tasks from a seed. `dates` and `deadlines` are similar: both output ISO 8601 dates."""

from collections.abc import Callable, Iterator
from random import Random

from cpift.utils.seeding import derive_seed

_MONTHS = "January February March April May June July August September October November December".split()
_NAMES = (
    "Ada Ben Carla David Elena Farid Grace Hugo Ines James Kate Leo Maria Noah Olga Paul Rosa Sam Tara Victor".split()
)
_CITIES = "Oslo Paris Lima Tokyo Cairo Berlin Madrid Boston Delhi Rome Dublin Vienna Seoul Toronto Sydney".split()
_JOBS = "nurse pilot chef lawyer teacher farmer dentist writer designer engineer plumber".split()
_COMPLAINTS = {
    "billing": ["I was charged twice", "my invoice is wrong", "I want a refund", "the price went up", "my card failed"],
    "shipping": ["my parcel is late", "the box came broken", "tracking is stuck", "it went next door", "nothing came"],
    "account": ["I forgot my password", "I am locked out", "change my email", "delete my profile", "I cannot log in"],
    "bug": ["the app crashes", "the page is blank", "search shows an error", "uploads freeze", "the menu is gone"],
}


def _generate_date_example(random: Random) -> tuple[str, str]:
    year, month, day = random.randint(1990, 2030), random.randint(1, 12), random.randint(1, 28)
    name = _MONTHS[month - 1]
    phrase = random.choice([f"{name} {day}, {year}", f"{day} {name} {year}", f"{day} {name[:3]} {year}"])
    return f"In ISO: {phrase}", f"{year}-{month:02}-{day:02}"


def _generate_deadline_example(random: Random) -> tuple[str, str]:
    date_prompt, date = _generate_date_example(random)
    return f"{random.choice(['Due', 'Pay by', 'Ends'])} {date_prompt.partition(': ')[2]}. When?", date


def _generate_time_example(random: Random) -> tuple[str, str]:
    hour, minute = random.randrange(24), random.randrange(60)
    phrase = f"{hour % 12 or 12}{random.choice(':.')}{minute:02} {'pm' if hour >= 12 else 'am'}"
    return f"In ISO: {phrase}", f"{hour:02}:{minute:02}"


def _generate_contact_example(random: Random) -> tuple[str, str]:
    name, city, job = random.choice(_NAMES), random.choice(_CITIES), random.choice(_JOBS)
    phrase = random.choice([f"{name}, {job} in {city}", f"{city} {job} {name}", f"our {job} {name} from {city}"])
    return f"To CSV: {phrase}", f"{name}, {job}, {city}"


def _generate_ticket_example(random: Random) -> tuple[str, str]:
    team = random.choice(sorted(_COMPLAINTS))
    prefix = random.choice(["", "Hi, ", "Help, ", "Hello, ", "Urgent: ", "Sorry, "])
    suffix = random.choice(["", " again", " today", ", thanks", ", please help"])
    return f"Route: {prefix}{random.choice(_COMPLAINTS[team])}{suffix}", team


_GENERATORS: dict[str, Callable[[Random], tuple[str, str]]] = {
    "dates": _generate_date_example,
    "deadlines": _generate_deadline_example,
    "times": _generate_time_example,
    "contacts": _generate_contact_example,
    "tickets": _generate_ticket_example,
}


def generate_demo_records(name: str, row_count: int, *seed: object) -> Iterator[dict[str, str]]:
    """Yield `row_count` prompt/completion records of the demo task `name`."""
    random = Random(derive_seed(*seed, name))
    for _ in range(row_count):
        prompt, completion = _GENERATORS[name](random)
        yield {"prompt": prompt, "completion": completion}
