"""Every private or version-dependent name of torch that the package uses."""

# ruff: noqa: F403

from torch._decomp import decomposition_table as decomposition_table
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv
from torch.fx.experimental.symbolic_shapes import rebind_unbacked as rebind_unbacked
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_unflatten as tree_unflatten

from torch_anf._compat.autograd import *
from torch_anf._compat.distributed import *
from torch_anf._compat.dynamo import *
from torch_anf._compat.export import *
from torch_anf._compat.functions import *
from torch_anf._compat.modes import *
from torch_anf._compat.modules import *
from torch_anf._compat.optimizers import *
from torch_anf._compat.script import *
from torch_anf._compat.shapes import *
from torch_anf._compat.tensors import *
