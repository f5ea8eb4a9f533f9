"""The row skeleton's Python half: the parts of a signature that all row kernels share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...arrays.plan import VECTOR_BYTES, Host, Plan
from ...kernel import Cuda, Kernel
from ...spec import DType, Tensor, Var, ceil_div
from ...spec.expr import IntLike
from ...spec.interface import Arg
from ...spec.params import Access, FoldedTensor, Param
from ...system import cuda
from .config import RowConfig
from .operands import FLOATS

FOLDER = Path(__file__).parent

_THREADS, _POOL = Var("threads", "int32"), Var("pool", "handle")


def has_clusters(plan: Plan) -> bool:
    return cuda.gpu(plan.device.ordinal).has_clusters


class RowSignature:
    """Declares one row kernel: for a GPU with `config`, or for the CPU with none."""

    def __init__(self, config: RowConfig | None) -> None:
        self.config = config
        self.vec = config.vec if config else 1
        self.rows = Var("rows", "int64")
        self.width = Var("width", "int64", divisibility=self.vec)
        self._alignment = VECTOR_BYTES if self.vec > 1 else None

    def matrix(
        self, name: str, dtype: str, access: Access = "read", width: IntLike | None = None
    ) -> tuple[Tensor, Var]:
        """An operand of any rank and the stride of its rows. `dtype` names a dtype variable."""
        stride = Var(f"{name}_stride", "int64", divisibility=self.vec)
        shape = [self.rows, self.width if width is None else width]
        return self.tensor(name, shape, dtype, access, [stride, 1]), stride

    def tensor(
        self,
        name: str,
        shape: Sequence[IntLike],
        dtype: str,
        access: Access = "read",
        strides: Sequence[IntLike] | None = None,
    ) -> Tensor:
        return FoldedTensor(
            name,
            shape,
            DType(dtype, FLOATS),
            strides=strides,
            data_alignment=self._alignment,
            access=access,
        )

    def groups(self, rows: IntLike) -> IntLike:
        """How many teams it takes to cover `rows` at once."""
        return ceil_div(rows, self.config.rows if self.config else 1)

    def tiles(self, rows: IntLike, width: IntLike) -> IntLike:
        return self.groups(rows) * ceil_div(width, self.config.span if self.config else 1)

    def kernel(
        self,
        name: str,
        stem: str,
        params: Sequence[Param | None],
        args: Sequence[Arg],
        teams: IntLike,
        constants: Mapping[str, bool],
    ) -> Kernel:
        """Absent parameters are None, here and in `launch`."""
        present = [param for param in params if param is not None]
        if (config := self.config) is None:
            host = [_THREADS, _POOL]
            source = FOLDER / f"{stem}.c"
            return Kernel(name, present + host, [*args, *host], cpu=source, constants=constants)
        on_cuda = Cuda(
            FOLDER / f"{stem}.cuh",
            grid=teams * config.cluster,
            block=config.threads * config.rows,
            cluster=config.cluster,
            pdl=True,
        )
        return Kernel(
            name, present, args, cuda=on_cuda, constants={**config.constants(), **constants}
        )


def launch(plan: Plan, kernel: Kernel, *args: Any) -> None:
    host = (Host.THREAD_COUNT, Host.THREAD_POOL) if plan.device.type == "cpu" else ()
    kernel.code.record(plan, *(arg for arg in args if arg is not None), *host)
