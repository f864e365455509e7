"""Knows whether Ray may be called. In a fork its calls hang, and after `ray.shutdown` they would
start a new cluster."""

import os

import ray


class Job:
    """This process's connection to Ray, which it makes if there is none."""

    def __init__(self) -> None:
        if not ray.is_initialized():
            ray.init()
        self.process, self._ids = os.getpid(), _ids()

    @property
    def is_current(self) -> bool:
        return os.getpid() == self.process and ray.is_initialized() and _ids() == self._ids


def node_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call, unused-ignore]


def _ids() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()  # each new cluster counts jobs from 1
