"""Numba's compiler, without the steps that a kernel does not need."""

from typing import Any

from numba.core import codegen, compiler, untyped_passes


class KernelCompiler(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        library = _InlinedLibrary if self.state.flags.no_cpython_wrapper else _KernelLibrary
        self.state.library = library(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.enable_object_caching()
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        # It is for closures and comprehensions, and costs time where there are none.
        pipeline.passes = [each for each in pipeline.passes if each[0] is not untyped_passes.InlineClosureLikes]
        pipeline.finalize()
        return [pipeline]


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """LLVM optimises once. Numba has it do so three times, to remove the counting of references."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _InlinedLibrary(_KernelLibrary):
    """It is optimised, and made into machine code, only as a part of its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # keeps a copy for the callers
        for function in self.get_defined_functions():
            function.linkage = "available_externally"
        super()._finalize_final_module()
