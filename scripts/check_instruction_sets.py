"""Check that a linked x86-64 binary reaches AVX instructions only through the runtime dispatch.

See Note [Link order] in CMakeLists.txt. The check follows every call, jump and stored address, from
the static initializers and the module's entry point. It needs binutils and an unstripped binary.
"""

import argparse
import bisect
import re
import subprocess
import sys
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

INSTRUCTION_SETS = ("sse2", "avx2", "avx512")  # from oldest to newest
# In 64-bit mode, these first bytes are the VEX prefixes (AVX, FMA, F16C, BMI) and the EVEX prefix.
INSTRUCTION_SET_BY_PREFIX = {"c4": "avx2", "c5": "avx2", "62": "avx512"}

SYMBOL_PATTERN = re.compile(r"^([0-9a-f]+) ([0-9a-f]+) \w (.+)$", re.MULTILINE)
INSTRUCTION_PATTERN = re.compile(r"^ *([0-9a-f]+):\t([0-9a-f]{2})[^\t\n]*\t(.*)$", re.MULTILINE)
TARGET_PATTERN = re.compile(r"([0-9a-f]+) <")
RELOCATION_PATTERN = re.compile(
    r"^([0-9a-f]+) +[0-9a-f]+ R_X86_64_(?:RELATIVE|64|GLOB_DAT|JUMP_SLOT) +([0-9a-f]+)",
    re.MULTILINE,
)
INIT_ARRAY_PATTERN = re.compile(r"\.init_array +INIT_ARRAY +([0-9a-f]+) [0-9a-f]+ ([0-9a-f]+)")


@dataclass
class ReferenceGraph:
    """A node is the address of a symbol, or an address that is outside every symbol."""

    names: dict[int, str]
    edges: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    # The nodes that contain an instruction of each instruction set.
    users: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    entry_points: set[int] = field(default_factory=set)


def run_tool(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read_reference_graph(binary: Path) -> ReferenceGraph:
    symbols = SYMBOL_PATTERN.findall(run_tool("nm", "--demangle", "--print-size", binary))
    sizes = {int(address, 16): int(size, 16) for address, size, _ in symbols}
    addresses = sorted(sizes)
    graph = ReferenceGraph({int(address, 16): name for address, _, name in symbols})

    def find_node(hex_address: str) -> int:
        address = int(hex_address, 16)
        start = addresses[bisect.bisect_right(addresses, address) - 1] if addresses else 0
        return start if 0 <= address - start < sizes.get(start, 0) else address

    disassembly = run_tool("objdump", "--disassemble", "--wide", binary)
    for address, first_byte, instruction in INSTRUCTION_PATTERN.findall(disassembly):
        if first_byte in INSTRUCTION_SET_BY_PREFIX:
            graph.users[INSTRUCTION_SET_BY_PREFIX[first_byte]].add(find_node(address))
        if target := TARGET_PATTERN.search(instruction):
            graph.edges[find_node(address)].add(find_node(target[1]))
        elif instruction.startswith("endbr64"):  # A PLT entry, which has no symbol, may start so.
            graph.edges[find_node(address)].add(find_node(f"{int(address, 16) + 4:x}"))

    headers = run_tool("readelf", "--wide", "--sections", "--relocs", binary)
    for address, target_address in RELOCATION_PATTERN.findall(headers):
        graph.edges[find_node(address)].add(find_node(target_address))
    for address, size in INIT_ARRAY_PATTERN.findall(headers):
        start = int(address, 16)
        graph.entry_points.update(range(start, start + int(size, 16), 8))
    graph.entry_points.update(
        node for node, name in graph.names.items() if name.startswith("PyInit_")
    )
    return graph


def find_kernel_table(graph: ReferenceGraph, instruction_set: str) -> int:
    table_name = f"focusops::cpu::{instruction_set}::kKernelTable"
    for node, name in graph.names.items():
        if name == table_name:
            return node
    sys.exit(f"the binary has no symbol {table_name}; it must be an unstripped x86-64 build")


def find_violations(graph: ReferenceGraph, instruction_set: str) -> list[list[str]]:
    """Return a reference chain to each function that is too new for `instruction_set`."""
    newer_sets = INSTRUCTION_SETS[INSTRUCTION_SETS.index(instruction_set) + 1 :]
    # The dispatch selects these tables only after it has tested the CPU.
    guarded_nodes = {find_kernel_table(graph, name) for name in newer_sets}
    unsupported_nodes = set().union(*(graph.users[name] for name in newer_sets))
    roots = graph.entry_points | {find_kernel_table(graph, instruction_set)}
    chains = {root: [root] for root in roots}
    queue = deque(roots)
    while queue:
        node = queue.popleft()
        for target in graph.edges[node] - guarded_nodes:
            if target not in chains:
                chains[target] = [*chains[node], target]
                queue.append(target)
    return [
        [graph.names[node] for node in chains[last_node] if node in graph.names]
        for last_node in sorted(unsupported_nodes.intersection(chains))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="path of the focusops._C extension")
    graph = read_reference_graph(parser.parse_args().binary)
    violation_count = 0
    for instruction_set in INSTRUCTION_SETS[:-1]:
        for chain in find_violations(graph, instruction_set):
            print(f"{instruction_set} code reaches newer instructions:", *chain, sep="\n  ")
            violation_count += 1
    print(f"{violation_count} functions are reachable on a CPU that cannot run them")
    return 1 if violation_count else 0


if __name__ == "__main__":
    sys.exit(main())
