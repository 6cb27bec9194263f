"""All-reduce of bfloat16 through torch.distributed, beside float32 of the same bytes in the same job."""

from functools import partial

from benchmarks import jobs
from benchmarks.allreduce import launched
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.report import Report, Settings
from gradwire.bench import MIB, format_size

MOST_TIME = {100 * MIB: 1.5}


def run(settings: Settings) -> Report:
    scores = Scores(settings)
    with jobs.start({"gradwire": launched(settings.workers)}, settings.workers) as started:
        for size in settings.sizes or ([MIB] if settings.quick else list(MOST_TIME)):
            contenders = {dtype: partial(started["gradwire"].seconds, size, dtype) for dtype in ("float32", "bfloat16")}
            pairs = {"bfloat16": Versus("float32", most_time=MOST_TIME.get(size))}
            scores.add(format_size(size), take_turns(contenders, 1, settings), pairs, bytes=size)
    return scores.report()
