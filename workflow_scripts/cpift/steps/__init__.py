"""One module for each kind of job: its job config, and a `run` function that calls the library.

The job config holds the part of the user's config that the step reads. It declares the step's `resource_class`, and
may define `describe_workload` for the resource estimate. `run` takes the job config, the job context, and the rule's
inputs and outputs as keyword arguments.

Rule files import these modules, so the library is imported `lazy`. A worker resolves all lazy imports before it calls
`run`. A slow import that only some jobs of a step need therefore belongs inside the function that uses it.
"""
