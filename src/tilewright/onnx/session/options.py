"""ONNX Runtime's options. Most only tune that library, and are accepted and passed over."""

import re
from enum import IntEnum
from typing import Any, NoReturn

from tilewright.core.dims import is_integer
from tilewright.core.errors import Error, Unsupported, invalid

# The entries that would change a result, or a file that is read or written. ONNX Runtime too ignores unknown ones.
_REFUSED_ENTRIES = re.compile(
    r"denormal_as_zero|approximation|fastmath|cast_chain|qdq_cleanup|accuracy_level|gqa_value_layout|moe[._]"
    r"|cpu_ep_fallback|compile_only|context_enable|\.save_|_file$|file_?(name|path)|folder"
    r"|\.intra_op_num_threads|\.enable_profiling"  # the attributes of these names are honoured
)


class GraphOptimizationLevel(IntEnum):
    """Every level gives the same program."""

    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT = range(4)
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """In either mode, kernels run one after another."""

    ORT_SEQUENTIAL, ORT_PARALLEL = range(2)


class ExecutionOrder(IntEnum):
    """Every order gives the same program."""

    DEFAULT, PRIORITY_BASED, MEMORY_EFFICIENT = range(3)


class _Options:
    logid, log_severity_level, log_verbosity_level = "", -1, 0

    def __init__(self) -> None:
        vars(self)["_entries"] = {}

    _entries: dict[str, str]

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name):  # a misspelt option would do nothing
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        vars(self)[name] = value

    def _add(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise invalid(f"{type(self).__name__}: entry", "two strings", (key, value))
        self._entries[key] = value

    def _get(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no entry {key!r}")  # as ONNX Runtime's callers expect
        return self._entries[key]


class SessionOptions(_Options):
    """For an `InferenceSession`, which honours `intra_op_num_threads`, `enable_profiling` and `profile_file_prefix`."""

    intra_op_num_threads = inter_op_num_threads = 0
    enable_profiling, profile_file_prefix = False, "onnxruntime_profile_"
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    use_deterministic_compute, optimized_model_filepath = False, ""
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode, execution_order = ExecutionMode.ORT_SEQUENTIAL, ExecutionOrder.DEFAULT
    _sizes: tuple[tuple[str, int], ...] = ()

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Sets `key` to `value`. A session refuses an entry that would change a result or a file."""
        self._add(key, value)

    def get_session_config_entry(self, key: str) -> str:
        """Returns the value of `key`."""
        return self._get(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The session declares `size` for the dimension `name`. Its program serves every size all the same."""
        self._sizes += ((name, size),)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Does nothing: a program serves every `size` of the dimensions that have this `denotation`."""

    def _refuse_weights(self, *_: Any) -> NoReturn:
        raise Unsupported("SessionOptions: initializers cannot be added: a model's weights must come from its file")

    add_initializer = add_external_initializers = add_external_initializers_from_files_in_memory = _refuse_weights

    def register_custom_ops_library(self, path: str) -> None:
        """Refuses any `path`."""
        raise Unsupported(f"SessionOptions: register_custom_ops_library: only ONNX Runtime can run {path}")

    def _check(self) -> None:
        if not is_integer(self.intra_op_num_threads):
            raise invalid("SessionOptions: intra_op_num_threads", "an integer", self.intra_op_num_threads)
        if self.optimized_model_filepath:
            raise Unsupported("SessionOptions: optimized_model_filepath: tilewright writes no optimised ONNX file")
        for key, value in self._entries.items():
            if value not in ("", "0") and _REFUSED_ENTRIES.search(key):
                raise Unsupported(f"SessionOptions: the entry {key!r} is not supported, and may not be passed over")


class RunOptions(_Options):
    """While `terminate` is true, the runs that have these options stop with an error. Any thread may set it."""

    terminate = only_execute_path_to_fetches = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Sets `key` to `value`. Such entries only tune ONNX Runtime."""
        self._add(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """Returns the value of `key`."""
        return self._get(key)

    def add_active_adapter(self, adapter: Any) -> None:
        """Refuses any `adapter`."""
        raise Unsupported("RunOptions: add_active_adapter: adapters are not supported")

    def _check(self) -> None:
        if self.terminate:
            raise Error("run: stopped, since the terminate flag of its RunOptions is set")
