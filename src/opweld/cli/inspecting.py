"""`opweld explain`, `opweld profile` and `opweld verify`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opweld.cli.job import ModelJob
from opweld.cli.options import Request
from opweld.cli.report import Report
from opweld.compiler.report.explanation import Explanation
from opweld.compiler.report.page import page, work_of_entries
from opweld.frontends.instance import input_types, instance
from opweld.ir.graph import Key
from opweld.support.files import writing
from opweld.tensor.dtypes import Array

MOST_NAMED = 6  # inputs in a page's header: a decoder has dozens


def explain(request: Request, html: str | None, seconds: float) -> Report:
    """`html` is the page's path, or empty for one named after the model."""
    job = ModelJob(request)
    program, _ = job.compile()
    if html is None:
        if not (request.files or request.shapes):
            return Report([program.explain()], _described(program.explanation))
        explanation = program.explanation_for(job.inputs(program.inputs))
        return Report([str(explanation)], _described(explanation))

    inputs = job.inputs(program.inputs)
    measured = program.profile(inputs, seconds)
    explanation, model = program.explanation.at(measured.sizes), request.model
    title = str(Path(*model.parts[-2:])) if model else "The built-in ResNet-50"
    path = html or f"{model.stem if model else 'resnet50'}.html"
    with writing(path) as file:
        file.write(page(title, [_timed_on(inputs)], explanation, measured).encode())
    report = Report([explanation.heading], _described(explanation))
    work = work_of_entries(explanation, measured)
    for number, partition in enumerate(report.data["partitions"]):
        partition["seconds"] = work[number].seconds if number in work else 0.0
    report.add("saved", path, saved=path)
    return report


def profile(request: Request, trace: Path | None, seconds: float) -> Report:
    job = ModelJob(request)
    program, _ = job.compile()
    measured = program.profile(job.inputs(program.inputs), seconds)
    data = {
        "summary": program.explanation.heading,
        "seconds": measured.seconds,
        "peaks": asdict(measured.peaks),
        "steps": [asdict(step) for step in measured.steps],
        "sizes": dict(measured.size_names),
    }
    report = Report([str(measured)], data)
    if trace:
        measured.save_trace(trace)
        report.add("saved", str(trace), saved=str(trace))
    return report


def verify(request: Request, tolerance: float | None) -> Report:
    job = ModelJob(request)
    reference = instance(job.source, job.inputs(input_types(job.source)), request.seed or 0)
    verdict = reference.verify(job.fusions, tolerance, request.threads)
    node = verdict.culprit
    data = {
        "ok": bool(verdict),
        "error": verdict.error,
        "tolerance": verdict.tolerance,
        "culprit": {"op": node.op.kind, "name": node.name, "id": node.id} if node else None,
    }
    return Report([str(verdict)], data, ok=bool(verdict))


def _described(explanation: Explanation) -> dict[str, Any]:
    return {
        "summary": explanation.heading,
        "inputs": {name: {"layout": port.layout} for name, port in explanation.inputs.items()},
        "rewrites": [asdict(rewrite) for rewrite in explanation.rewrites],
        "partitions": [asdict(entry) for entry in explanation.entries],
        "outputs": {name: asdict(port) for name, port in explanation.outputs.items()},
        "sizes": dict(explanation.sizes),
    }


def _timed_on(inputs: Mapping[Key, Array]) -> str:
    shapes = [f"{key} {list(array.shape)}" for key, array in inputs.items()]
    more = f" and {len(shapes) - MOST_NAMED} more" if len(shapes) > MOST_NAMED else ""
    return f"timed on {', '.join(shapes[:MOST_NAMED]) or 'no inputs'}{more}"
