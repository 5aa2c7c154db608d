"""A model behind the interface of ONNX Runtime's InferenceSession."""

import contextvars
import copy
import datetime
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.compiler.timeline import Timeline, recording
from tilewright.core.arrays import Array
from tilewright.core.errors import InvalidArgument, invalid, invalid_kind
from tilewright.engine.machine import stop_check, with_own_threads
from tilewright.onnx.arguments import Argument, ModelMetadata, Source
from tilewright.onnx.model import Model
from tilewright.onnx.session.options import RunOptions, SessionOptions
from tilewright.onnx.session.values import IOBinding, OrtValue

PROVIDER = "CPUExecutionProvider"
_KEYWORDS = {"disabled_optimizers", "enable_fallback"}  # which only tune ONNX Runtime


class InferenceSession:
    """Loads a model as `load` does, and runs it as ONNX Runtime's class of this name would.

    Args:
        path_or_bytes: The model.
        sess_options: A `SessionOptions`, which is read now.
        providers, provider_options: Any but the CPU's is passed over with a warning.
        kwargs: ONNX Runtime's `disabled_optimizers` and `enable_fallback`, which change nothing.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise invalid_kind("InferenceSession: sess_options", "tilewright's SessionOptions, or None", sess_options)
        if unknown := [name for name, value in kwargs.items() if value and name not in _KEYWORDS]:
            raise invalid("InferenceSession: keywords", f"only {' and '.join(sorted(_KEYWORDS))}", unknown[0])
        self._options = options = copy.deepcopy(sess_options) or SessionOptions()
        options._check()
        self.set_providers(providers, provider_options)
        threads = options.intra_op_num_threads
        # Each call runs in a copy of this context, which names the pool of threads and the timeline.
        self._context = with_own_threads(self, threads) if threads > 0 else contextvars.Context()
        self.model: Model = self._context.run(Model, path_or_bytes)
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._profile = ""  # its file's name
        if options.enable_profiling:
            self._profile = f"{options.profile_file_prefix}_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
            self._context.run(recording.set, timeline := Timeline())
            self._save_profile = weakref.finalize(self, timeline.save, os.path.abspath(self._profile))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """Returns the outputs in `output_names`, or all for None. `input_feed` has the inputs by name.

        `run_options` can stop the run from another thread.
        """
        context = self._context.copy()
        if run_options is not None:
            if not isinstance(run_options, RunOptions):
                raise invalid_kind("run: run_options", "tilewright's RunOptions, or None", run_options)
            run_options._check()
            context.run(stop_check.set, run_options._check)
        return context.run(self.model.run, output_names, input_feed)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`run(output_names, input_feed, run_options)` in a new thread.

        That then calls `callback` with the results, `user_data`, and an error's text or "".
        """

        def run() -> None:
            try:
                results, problem = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        feeds = copy.copy(input_feed)
        threading.Thread(target=run).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Returns the results of `run(output_names, input_dict_ort_values, run_options)`, each as an `OrtValue`."""
        return [*map(OrtValue, self.run(output_names, input_dict_ort_values, run_options))]

    def io_binding(self) -> IOBinding:
        """Returns an empty `IOBinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Runs on the inputs of `iobinding`, which gets the outputs. `run_options` is as in `run`."""
        if not isinstance(iobinding, IOBinding):
            raise invalid_kind("run_with_iobinding: iobinding", "an IOBinding", iobinding)
        if not iobinding._targets:
            raise InvalidArgument("run_with_iobinding: no output is bound")
        iobinding._take(self.run([*iobinding._targets], iobinding._inputs, run_options))

    def end_profiling(self) -> str:
        """Writes the trace of the runs so far, and records no more. Returns the file's name, or "" if there is none."""
        name, self._profile = self._profile, ""
        if name:
            (context := self._context.copy()).run(recording.set, None)
            self._context = context
            self._save_profile()
        return name

    def get_inputs(self) -> list[Argument]:
        """Returns the inputs that must be fed."""
        return self._described(self.model.get_inputs())

    def get_outputs(self) -> list[Argument]:
        """Returns the outputs, in the graph's order."""
        return self._described(self.model.get_outputs())

    def get_overridable_initializers(self) -> list[Argument]:
        """Returns the inputs that have an initializer, and so need not be fed."""
        return self._described(each for name, each in self.model._inputs.items() if name not in self.model._required)

    def get_modelmeta(self) -> ModelMetadata:
        """Returns what the file says of itself."""
        metadata: ModelMetadata = copy.deepcopy(self.model._metadata)
        return metadata

    def get_session_options(self) -> SessionOptions:
        """Returns the options that it was made with."""
        return copy.deepcopy(self._options)

    def get_providers(self) -> list[str]:
        """Returns the name of ONNX Runtime's provider for the CPU."""
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Returns the provider's options, of which there are none."""
        return {PROVIDER: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """Warns of `providers` other than the CPU's. Its `provider_options` only tune ONNX Runtime."""
        if not isinstance(providers, list | tuple | None):
            raise invalid_kind("InferenceSession: providers", "a list, or None", providers)
        for provider in providers or ():
            if (name := provider[0] if isinstance(provider, tuple) and provider else provider) != PROVIDER:
                warnings.warn(f"The provider {name!r} is not available, so the model runs on the CPU", stacklevel=3)

    def disable_fallback(self) -> None:
        """Does nothing, since there is one provider."""

    enable_fallback = disable_fallback

    def _described(self, arguments: Iterable[Argument]) -> list[Argument]:
        """Callers write to the shapes. ONNX Runtime gives an empty one for an unknown rank."""
        sizes: dict[Any, Any] = dict(self._options._sizes)
        return [each._replace(shape=[sizes.get(n, n) for n in each.shape or ()]) for each in arguments]
