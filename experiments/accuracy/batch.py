"""Prices one run under many sets of constants at once, with the product's own code.

The estimate is plain arithmetic in its constants, and the cost model prices many layouts at once. So each
constant is passed as an array, and the run's layout is repeated once for each of its entries.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache

import numpy as np

from pipeline.accuracy.prediction import Basis, Prediction, build_case
from pipeline.analytic.block_cost import BlockPricer
from pipeline.analytic.operations import block_table
from pipeline.analytic.table import Work
from pipeline.planning.constants import efficiency_of
from pipeline.planning.defaults import kernels_of
from pipeline.search.cost import price_all
from pipeline.search.cost_model import CostModel
from pipeline.spec.run import MeasuredRun
from pipeline.spec.runtime import Runtime
from pipeline.spec.units import DTYPE_BYTES
from pipeline.workflows.catalog import find_device

device_of = cache(find_device)
_RUNTIME = frozenset(field.name for field in fields(Runtime))


class Batch:
    def __init__(self, run: MeasuredRun) -> None:
        """Raises InputError for a run that cannot be priced."""
        self.run, self.case = run, build_case(run.setup, Basis(device_of(run.setup.device)))
        built, layout = self.case.built, self.case.strategy.layout
        self.framework, recipe = built.framework, built.recipe
        self.kernels, self.model = kernels_of(recipe, built.framework), CostModel(built.problem)
        work = Work(
            layout.micro_batch, recipe.seq_len, layout.sharding, DTYPE_BYTES[recipe.dtype], self.kernels
        )
        self.tables = [
            block_table(
                recipe.model,
                block,
                work if recipe.model.has_experts(block) else work._replace(sharding=layout.sharding.dense),
            )
            for block in self.model.chain.kinds
        ]

    def predictions(self, values: Mapping[str, np.ndarray]) -> list[Prediction]:
        built, problem, strategy = self.case.built, self.case.problem, self.case.strategy
        sets, job = len(values["matmul"]), problem.job
        efficiency = efficiency_of(values, built.device, self.framework)
        pricer = BlockPricer(
            built.device,
            built.recipe.dtype,
            self.kernels,
            efficiency,
            job.devices_per_node,
            bool(built.recipe.model.experts),
        )
        costs = [pricer.block_cost(table) for table in self.tables]
        figures = np.empty((sets, len(costs), len(costs[0])))
        for kind, cost in enumerate(costs):
            for column, figure in enumerate(cost):
                figures[:, kind, column] = np.nan if figure is None else figure
        if self.run.setup.moe_routing == "natural":
            job = replace(job, imbalance=values["natural_imbalance"][:, None])
        runtime = replace(
            problem.runtime, **{name: values[name][:, None] for name in _RUNTIME & values.keys()}
        )
        if "inter_node_gbit_per_node" in built.assumed:
            runtime = replace(runtime, sync_scale=runtime.sync_scale * values["unstated_network"][:, None])
        self.model.problem = self.model.traffic.problem = replace(problem, job=job, runtime=runtime)
        layouts = self.model.costs([strategy.layout] * sets, figures)
        return [Prediction(self.case, one) for one in price_all(self.model, layouts, [strategy] * sets)]
