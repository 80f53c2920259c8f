"""The work of `wirelap check`: the verdict on each anode of one file, as text or JSON."""

import json
from collections.abc import Iterator

from wirelap.app.frames.anodes import Part
from wirelap.app.frames.inputs import Event, FrameInput
from wirelap.app.frames.many_files import Job
from wirelap.imaging.fit.score import Matcher
from wirelap.imaging.fit.verdict import CannotTellError, Evidence, Verdict


def check_file(
    source: FrameInput,
    job: Job,
    events: Iterator[Event],
    threshold: float,
    dead_as_hit: bool,
    as_json: bool,
) -> tuple[bool, str]:
    """Whether every anode that can tell fits, and the report. It is an error if none can tell."""

    def matcher(part: Part) -> Matcher:
        return Matcher(source.anodes.cells(part), source.anodes.prepared(part, source.plan))

    evidence: dict[Part, Evidence] = {}
    for event in events:
        own = evidence.setdefault(event.part, Evidence(threshold, dead_as_hit))
        own.add(matcher(event.part), event.frame)
    results: dict[int | None, Verdict | CannotTellError] = {}
    for part, own in evidence.items():
        try:
            results[part.anode] = own.verdict(matcher(part))
        except CannotTellError as error:
            results[part.anode] = error
    verdicts = [result for result in results.values() if isinstance(result, Verdict)]
    if not verdicts:
        raise CannotTellError(next(iter(results.values())))
    report = _json if as_json else _text
    return all(verdicts), "\n".join(report(job, *item) for item in results.items())


def _json(job: Job, anode: int | None, result: Verdict | CannotTellError) -> str:
    found = result.as_dict() if isinstance(result, Verdict) else {"fits": None, "why": str(result)}
    return json.dumps({"file": str(job.path), "anode": anode, **found})


def _text(job: Job, anode: int | None, result: Verdict | CannotTellError) -> str:
    return f"{job.path}{'' if anode is None else f', anode {anode}'}: {result}"
