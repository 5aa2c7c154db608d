"""The options that are not particular to a driver."""

import re

from tilewright.bench import attributes, perf, values
from tilewright.bench.problem import Option
from tilewright.bench.values import boolean, choice, natural, positive


def _matching(pattern: str, expected: str, default: str = "") -> Option:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text.upper()):
            raise ValueError(f"expected {expected}, got {text!r}")
        return text.upper()

    return Option(parse, default, product=False)


def _threads(text: str) -> int | None:
    count = text.partition(":")[0]
    return None if count == "auto" else positive(count)


# `--reset` leaves these alone.
GLOBAL = {
    "mode": _matching("[CLIRBPFS]|CP|PC", "one of C, L, I, R, B, P, F and S", "C"),
    "mode-modifier": _matching("[PM]*", "P, M or both"),
    "engine": _matching("(CPU|GPU)(:[0-9]+)?", "cpu or gpu", "cpu"),
    "verbose": Option(natural, "0", product=False),
    "start": Option(natural, "0", product=False),
    "sample": Option(natural, "0", product=False),
    "repeats-per-prb": Option(positive, "1", product=False),
    "max-ms-per-prb": Option(values.real, "3000", product=False),
    "fix-times-per-prb": Option(natural, "0", product=False),
    "perf-template": Option(perf.template, "def", product=False),
    "global-impl": Option(values.words, product=False),
    "global-skip-impl": Option(values.words, product=False),
}

# These choose problems and kernels, and do not describe a problem.
FILTERS = {
    "match": Option(values.regex, product=False),
    "impl": Option(values.words, product=False),
    "skip-impl": Option(values.words, product=False),
}

THREADS = {
    "ctx-init": Option(_threads, "auto"),  # a program serves any number of threads
    "ctx-exe": Option(_threads, "auto"),
}

SHARED = {
    "attr-scales": Option(attributes.per_argument("f32", values.real)),
    "attr-zero-points": Option(attributes.per_argument("s32", values.integer)),
    "attr-precomputed-reductions": Option(attributes.per_argument("s32", values.integer)),  # kernels make their own
    "attr-post-ops": Option(attributes.post_ops),
    "attr-fpmath": Option(attributes.fpmath, "strict"),
    "attr-acc-mode": Option(choice("strict relaxed any f32 s32 f16"), "strict"),
    "attr-rounding-mode": Option(attributes.stochastic_rounding),
    "attr-dropout": Option(attributes.dropout),
    "attr-deterministic": Option(boolean, "false"),  # results always are
    "attr-scratchpad": Option(choice("library user"), "library"),  # a program always brings its own
    **THREADS,
}

# They steer parts of oneDNN or of benchdnn that have no counterpart here.
IGNORED = {
    *("allow-enum-tags-only", "attr-same-pd-check", "buffer-prefix", "canonical", "check-ref-impl", "cold-cache"),
    *("cpu-isa-hints", "execution-mode", "fast-ref", "mem-check", "memory-kind", "num-streams", "stream-kind"),
    "summary",
}

# These are accepted too, but whoever gives one is told that the times are without it.
UNMEASURED = {
    *("attr-precomputed-reductions", "cold-cache", "cpu-isa-hints", "cross-engine", "execution-mode", "memory-kind"),
    *("num-streams", "stream-kind"),
}

OLD_NAMES = {"bia_dt": "bia-dt"}


def old_types(configuration: str) -> str:
    """`--cfg=u8s8u8` as `--dt` spells it. A suffix chose benchdnn's data, and a fourth type is the accumulator's."""
    types, name = re.sub("_(wino|full|no_limits)$", "", configuration.lower()), values.TYPES.replace(" ", "|")
    if not re.fullmatch(f"({name}){{0,4}}", types):
        raise ValueError(f"expected types run together, as in f32 or u8s8u8, got {configuration!r}")
    return ":".join(re.findall(name, types)[:3])
