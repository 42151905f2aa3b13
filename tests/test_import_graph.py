"""The package has no import cycle, counting imports under TYPE_CHECKING and inside functions."""

from graphlib import TopologicalSorter

import grimp


def test_import_graph_is_acyclic():
    graph = grimp.build_graph("mcp_audit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
