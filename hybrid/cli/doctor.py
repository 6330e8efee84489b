"""Implements `hybrid doctor`."""

from argparse import Namespace

from hybrid.cli import terminal
from hybrid.errors import BackendError
from hybrid.measure.doctor import examine_gpu, gpu_report, machine, machine_report
from hybrid.settings import Settings
from hybrid.validate import check_settings


def doctor(args: Namespace) -> None:
    check_settings(settings := Settings(device=args.device or 0, threads=args.threads))
    facts = machine(settings)
    if not args.json:  # before the GPU's part, which compiles for a minute and may crash
        terminal.say(machine_report(facts))
    gpu = examine_gpu(settings)
    terminal.report(args.json, facts | gpu, gpu_report(gpu))
    if gpu["fault"]:
        raise BackendError("the GPU cannot be used, so models run on the CPU")
