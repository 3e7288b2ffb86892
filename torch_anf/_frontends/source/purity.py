"""The functions that Python runs as a program is recorded, and the values that they are given.

Such a function computes from its arguments and does nothing else, so its result is a constant for
as long as they are. Any other is compiled from its source, or is left to Python on every call.
"""

import dataclasses
import enum
import inspect
import re
import types
from typing import Any

import torch

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.lasting import is_library

# By package. A class stands for its constructor and its methods.
_PURE_NAMES = {
    "builtins": """ascii bin bytes chr complex dir divmod float format frozenset hash hex int bool
        issubclass oct ord pow range repr slice str dict_keys mappingproxy type.mro""",
    "math": """acos acosh asin asinh atan atan2 atanh cbrt ceil comb copysign cos cosh degrees dist
        erf erfc exp exp2 expm1 fabs factorial floor fma fmod frexp fsum gamma gcd hypot isclose
        isfinite isinf isnan isqrt lcm ldexp lgamma log log10 log1p log2 modf nextafter perm pow
        radians remainder sin sinh sqrt sumprod tan tanh trunc ulp""",
    "cmath": """acos acosh asin asinh atan atanh cos cosh exp isclose isfinite isinf isnan log log10
        phase polar rect sin sinh sqrt tan tanh""",
    "_operator": "index",
    "fractions": "Fraction",
    "re": "Match Pattern compile escape findall fullmatch match search split sub subn",
    "textwrap": "dedent fill indent shorten wrap",
    "posixpath": "basename dirname join normpath split splitext",
    "inspect": "Parameter Signature getfullargspec isfunction ismethod signature",
    "typing": "_tp_cache get_args get_origin",
    "packaging": "Version _BaseVersion parse",
    "torch": "device dtype finfo iinfo",
    "numpy": """ufunc.reduce ufunc.accumulate ufunc.outer dtype finfo iinfo ndarray
        generic all allclose amax amin any append arange argmax argmin argsort argwhere around array
        array_equal array_split asarray ascontiguousarray atleast_1d atleast_2d average bincount
        blackman block broadcast_arrays broadcast_shapes broadcast_to clip column_stack concatenate
        convolve copy count_nonzero cov cross cumprod cumsum delete diag diag_indices diagonal diff
        digitize dot dstack einsum empty empty_like expand_dims eye flatnonzero flip fliplr flipud
        full full_like geomspace gradient hamming hanning histogram hstack identity imag indices
        inner insert interp isclose iscomplexobj isin isscalar issubdtype ix_ kron linspace logspace
        max mean median meshgrid min moveaxis nan_to_num ndim nonzero ones ones_like outer pad
        percentile polyfit polyval prod ptp quantile ravel ravel_multi_index real repeat reshape
        result_type roll round searchsorted setdiff1d shape sinc size sort split squeeze stack std
        sum swapaxes take tensordot tile trace transpose trapezoid tri tril tril_indices triu
        triu_indices unique unravel_index vander var vstack where zeros zeros_like
        cholesky det eig eigh eigvals eigvalsh inv lstsq matrix_power matrix_rank norm pinv qr
        slogdet solve svd fft fftfreq fftshift ifft ifftshift irfft rfft rfftfreq
        chebgauss hermegauss hermgauss laggauss leggauss""",
}
_PURE = {(package, name) for package, names in _PURE_NAMES.items() for name in names.split()}
_IMPURE_METHODS = {"tofile", "dump", "setflags", "resize", "bind", "bind_partial"}

_PLAIN = (
    *(
        types.NoneType,
        types.EllipsisType,
        types.NotImplementedType,
        int,
        float,
        complex,
        str,
        bytes,
    ),
    *(range, frozenset, type, enum.Enum, types.ModuleType, types.FunctionType),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GenericAlias, types.UnionType, re.Pattern, re.Match, dataclasses.Field),
    torch.ScriptFunction,
    *(inspect.Signature, inspect.Parameter, _compat.OpOverload, _compat.OpOverloadPacket),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_PLAIN_PACKAGES = ("fractions", "packaging", "typing")
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()))  # What they show may change.


class NotPlain(Unsupported):
    """Python's own code would have been given a tensor, or an object that it could read at will."""

    def __init__(self, kind: str) -> None:
        super().__init__(f"this use of a {kind}")
        self.kind = kind


def package_of(function: Any) -> str:
    owner = getattr(function, "__objclass__", function)
    home = function.__globals__.get("__name__") if type(function) is types.FunctionType else None
    home = home or getattr(owner, "__module__", None)
    holder = getattr(function, "__self__", function)
    home = home or (holder if isinstance(holder, type) else type(holder)).__module__
    return home if home.startswith("numpy.random") else home.partition(".")[0]


def is_users(thing: Any) -> bool:
    """Whether a function or a class is from outside Python's own library, torch and NumPy."""
    return not is_library(package_of(thing)) and not package_of(thing).startswith("namedtuple_")


def name_of(function: Any) -> str:
    """As the user would write it."""
    package = package_of(function)
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    name = name or type(function).__name__
    return name if package == "builtins" else f"{package.lstrip('_')}.{name}"


def is_pure(function: Any) -> bool:
    package, owner = package_of(function), getattr(function, "__objclass__", function)
    if type(function).__name__ == "ufunc":
        return True
    if package == "numpy" and isinstance(owner, type) and _is_numpy(owner, "generic"):
        return getattr(function, "__name__", "") not in _IMPURE_METHODS
    code = getattr(function, "__code__", None)
    name = code.co_qualname if code else getattr(function, "__qualname__", "")
    is_listed = (package, name) in _PURE or (package, name.partition(".")[0]) in _PURE
    return is_listed and name.rpartition(".")[2] not in _IMPURE_METHODS


def _is_numpy(kind: type, *names: str) -> bool:
    return any(c.__module__ == "numpy" and c.__name__ in names for c in kind.__mro__)


def is_plain(value: Any, is_outside: bool) -> bool:
    """Whether all that can be read from it stays the same for as long as it is the same object."""
    if isinstance(value, _VIEWS):
        return not is_outside
    kind = type(value)
    if isinstance(value, _PLAIN) or kind.__module__.partition(".")[0] in _PLAIN_PACKAGES:
        return True
    is_record = is_outside and _is_numpy(kind, "void")
    return _is_numpy(kind, "generic", "dtype", "finfo", "iinfo", "ufunc") and not is_record


def has_own_text(value: Any) -> bool:
    """Whether its class says in Python how it is shown."""
    methods = (getattr(type(value), name) for name in ("__str__", "__repr__", "__format__"))
    return any(isinstance(method, types.FunctionType) for method in methods)
