"""The one protocol base: steps per item, streaming, the failed set, Continue and result checks."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Sequence

from pwem.protocols import EMProtocol
from pyworkflow import BETA
from pyworkflow.object import Set
from pyworkflow.protocol import GPU_LIST, STATUS_NEW, STEPS_PARALLEL, USE_GPU, params

from emrestore.contract.errors import UserError
from emrestore.contract.jobs import to_json
from emrestore_plugin.conversion import Snapshot, append, file_name, path_of, read_set
from emrestore_plugin.forms import in_form_words

_MOST_LINES = 10


@dataclass(frozen=True)
class Work:
    """One step's worth of work."""

    #: The files that it reads. Continue does it again if one has changed.
    files: Sequence[Path] = ()
    #: The input item that its result describes, and that goes to the failed set if it fails.
    source: Any = None
    #: Whatever else the protocol's `_process` needs.
    detail: Any = None
    #: Why it cannot be done, if that is known beforehand.
    problem: str = ""
    #: Anything else that decides its result, as plain data.
    more: Any = None


@dataclass(frozen=True)
class Offer:
    """The work that the inputs offer so far, by tsId, and whether more may come."""

    work: dict[str, Work] = field(default_factory=dict)
    is_open: bool = False

    def also_reading(self, path: Path | str) -> Offer:
        """Add a file that all the work depends on, such as a model."""
        work = {n: replace(one, files=[*one.files, Path(path)]) for n, one in self.work.items()}
        return Offer(work, self.is_open)


class ProtEmrestoreBase(EMProtocol):
    """A subclass defines its form, `_offer` and `_process`, and `_new_set` if it gives a set.

    The executor's own thread watches the inputs, so streaming needs no thread of its own.
    """

    _devStatus = BETA
    stepsExecutionMode = STEPS_PARALLEL
    #: The names of the output, and of the set of input items that failed.
    output_name, failed_name = "", "failed_tomograms"
    #: Further sets, to which `_process` itself publishes an item under the same name.
    other_output_names: Sequence[str] = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._snapshots: dict[str, Snapshot] = {}
        self._taken: dict[str, Work] = {}
        self._errors: list[str] = []

    def _offer(self) -> Offer:
        """Say what there is to do. Raises `UserError` if the form makes no sense."""
        raise NotImplementedError

    def _process(self, name: str, work: Work) -> Any:
        """Do one item, and give its Scipion object, if any. `name` is safe in a path."""
        raise NotImplementedError

    def _new_set(self, name: str) -> Any:
        """Make an empty set for results or for failed inputs."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """Give the form's values that decide the results."""
        return {}

    def _define_compute_params(self, form: Any) -> None:
        form.addHidden(
            USE_GPU, params.BooleanParam, default=True, label="Use GPU", help="No runs on the CPU."
        )
        form.addHidden(
            GPU_LIST,
            params.StringParam,
            default="0",
            label="GPU IDs",
            help="Each item takes one GPU. To use them all, give one more thread than GPUs.",
        )
        form.addParallelSection(threads=1, mpi=0)

    def _define_model_field(self, form: Any, about: str) -> None:
        field = {"pointerClass": "EmrestoreModel", "important": True, "label": "Model"}
        form.addParam("model", params.PointerParam, help=about, **field)

    def _read(self, input_name: str) -> Snapshot:
        """Read the set that a form field points to."""
        earlier = self._snapshots.get(input_name)
        self._snapshots[input_name] = read_set(getattr(self, input_name).get(), earlier)
        return self._snapshots[input_name]

    # Validation

    def _validate(self) -> list[str]:
        pointers = [n for n, p in self.getDefinition().iterPointerParams() if not p.allowsNull]
        if any(self.evalParamCondition(n) and getattr(self, n).get() is None for n in pointers):
            return []  # Scipion reports empty inputs itself.
        self._snapshots.clear()
        try:
            self._settings()
            offer = self._offer()
        except UserError as error:
            return shortened(in_form_words(self, str(error)).splitlines())
        # A stream goes on past a bad item, and so does a run that has already set it aside.
        known = self.failures()
        problems = [w.problem for name, w in offer.work.items() if w.problem and name not in known]
        if offer.is_open and len(problems) < len(offer.work):
            problems = []
        if self.usesGpu() and not self.getGpuList():
            problems.append('Give a GPU ID, or set "GPU IDs" to No.')
        if not (offer.work or offer.is_open):
            problems.append("The input is empty.")
        return shortened(problems)

    # Steps

    def _insertAllSteps(self) -> None:
        # Scipion would skip any step that it has run before. `_keep_current` judges that instead.
        self._launch = uuid.uuid4().hex
        self._snapshots.clear()
        self._keep_current(self._offer())
        self._insertFunctionStep(self.close_step, self._launch, wait=True, needsGPU=False)
        self._insert_new_work()

    def _stepsCheck(self) -> None:
        if self._steps[0].isWaiting() and not self.isFailed():
            self._insert_new_work()
            if self._newSteps:
                self.updateSteps()

    def _insert_new_work(self) -> None:
        offer, closing = self._offer(), self._steps[0]
        for ts_id, work in offer.work.items():
            if ts_id not in self._taken:
                self._taken[ts_id] = work
                step = self._insertFunctionStep(
                    self.item_step, ts_id, self._launch, prerequisites=[], needsGPU=self.usesGpu()
                )
                closing.addPrerequisites(step)
        if not offer.is_open:
            closing.setStatus(STATUS_NEW)

    def item_step(self, ts_id: str, _launch: str) -> None:
        """Do one item. Its failure does not stop the others."""
        work = self._taken[ts_id]
        stamp = self._stamp(work)
        try:
            if work.problem:
                raise UserError(work.problem)
            result = self._process(file_name(ts_id), work)
        except (UserError, OSError) as error:
            self._errors.append(in_form_words(self, str(error)))
            self._set_aside(ts_id, work.source, str(error))
        else:
            if result is not None:
                self._publish(self.output_name, result, in_set=work.source is not None)
            self._note(ts_id, "done").write_text(stamp)

    def close_step(self, _launch: str) -> None:
        """Close the outputs. A run in which nothing succeeded has failed."""
        with self._lock:
            self._closeOutputSet()
        if len(self._errors) == len(self._taken):
            raise UserError("\n".join(shortened(self._errors)) or "The input is empty.")

    # Outputs

    def _publish(self, output_name: str, result: Any, in_set: bool = True) -> None:
        with self._lock:
            output: Any = getattr(self, output_name, None)
            is_new = output is None
            if in_set:
                if is_new:
                    output = self._new_set(output_name)
                else:
                    output.enableAppend()
                append(output, result)
                output.setStreamState(Set.STREAM_OPEN)
                output.write()
                self._updateOutputSet(output_name, output)
            elif is_new:
                output = result
                self._defineOutputs(**{output_name: output})
            else:
                # Later runs point at the object, so it is changed and not replaced.
                output.copy(result, copyId=False)
            if is_new:
                for name, pointer in self.iterInputAttributes():
                    if self.evalParamCondition(name) and pointer.get() is not None:
                        self._defineSourceRelation(pointer, output)
            self._store(output)

    def _published(self, output_name: str = "") -> dict[str, Any]:
        """Give the items of an output set by name, and none while there is no such set."""
        output = getattr(self, output_name or self.output_name, None)
        return {} if output is None else read_set(output).items

    def _published_count(self) -> int:
        output = getattr(self, self.output_name, None)
        return 0 if output is None else int(output.getSize())

    def _set_aside(self, ts_id: str, source: Any, message: str) -> None:
        """Note why an item failed, and put it in the failed set."""
        message = in_form_words(self, message)
        self.error(f"{ts_id} failed: {message}")
        self._note(ts_id, "failed").write_text(f"{ts_id}\n{message}", "utf-8")
        if (
            self.failed_name
            and source is not None
            and path_of(source.getFileName() or "").is_file()
        ):
            self._publish(self.failed_name, source.clone())

    def failures(self) -> dict[str, str]:
        """Give the message of each item that failed, by tsId."""
        notes = sorted(Path(self._getExtraPath("items")).glob("*.failed"))
        return dict(note.read_text("utf-8").partition("\n")[::2] for note in notes)

    def _note(self, ts_id: str, kind: str) -> Path:
        folder = Path(self._getExtraPath("items"))
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{file_name(ts_id)}.{kind}"

    def _stamp(self, work: Work) -> str:
        """Describe all that decides an item's result."""
        files = [
            [path, path.stat().st_size, path.stat().st_mtime_ns]
            for path in work.files
            if path.exists()
        ]
        source = work.source and work.source.getObjDict()
        return to_json([self._settings(), files, source, work.more])

    def _keep_current(self, offer: Offer) -> None:
        """On Continue, keep the results that still stand, and let everything else be done again."""

        def stands(ts_id: str, result: Any) -> bool:
            note = self._note(ts_id, "done")
            if not (
                ts_id in offer.work and note.exists() and path_of(result.getFileName()).exists()
            ):
                return False
            return note.read_text() == self._stamp(offer.work[ts_id])

        output = getattr(self, self.output_name, None)
        if isinstance(output, Set):
            earlier = read_set(output).items
        else:
            earlier = {} if output is None else dict.fromkeys(offer.work, output)
        kept = {ts_id: result for ts_id, result in earlier.items() if stands(ts_id, result)}
        self._taken = {ts_id: offer.work[ts_id] for ts_id in kept}
        if isinstance(output, Set):
            self._refill(self.output_name, list(kept.values()))
        elif kept:
            # Nothing is redone, so what was set aside stays so.
            self._taken = dict(offer.work)
            return
        for name in filter(self.hasAttribute, self.other_output_names):
            items = self._published(name)
            self._refill(name, [item for ts_id, item in items.items() if ts_id in kept])
        for note in Path(self._getExtraPath("items")).glob("*.failed"):
            note.unlink()
        if hasattr(self, self.failed_name):
            self._refill(self.failed_name, [])

    def _refill(self, output_name: str, items: list[Any]) -> None:
        """Leave only `items` in an output set, and open it."""
        output = getattr(self, output_name)
        if len(items) < output.getSize():
            output.close()
            fresh = self._new_set(output_name)
            for item in items:
                append(fresh, item)
            output = fresh
        self._updateOutputSet(output_name, output)

    def _failure_summary(self) -> list[str]:
        lines = [f"{ts_id}: {message}" for ts_id, message in self.failures().items()]
        return [f"*{len(lines)} failed.* Continue tries again.", *shortened(lines)] if lines else []


def shortened(lines: Sequence[str]) -> list[str]:
    """Keep a list of messages short enough for a window."""
    lines = list(dict.fromkeys(lines))
    more = len(lines) - _MOST_LINES
    return lines if more <= 0 else [*lines[:_MOST_LINES], f"... and {more} more."]
