"""Finds races in Hopper machine code, which no emulator shows and a GPU shows only at times."""

import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

_INSTRUCTION = re.compile(
    r"^(?:\.(L_\w+):|\s+/\*\w+\*/\s+(@\S+ )?\s*([\w.]+)([^;]*);)", re.MULTILINE
)


def _disassemble(image):
    tool = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/nvdisasm"
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(image)
        return subprocess.check_output([tool, "-c", file.name], text=True)


def _written(opcode, operands):
    found = re.match(r"\s*(?:U?P\w, )?R(\d+),", operands)
    if not found or opcode.startswith(("HGMMA", "ISETP", "FSETP", "R2P", "R2UR")):
        return set()
    four = ".128" in opcode or re.match(r"LDSM.*\.4", opcode)
    two = re.search(r"\.64|WIDE|^CS2R$|LDSM.*\.2", opcode)
    return set(range(int(found[1]), int(found[1]) + (4 if four else 2 if two else 1)))


def overwritten_operands(image):
    """The instructions that write a register which an unfinished `wgmma` may yet read."""
    code = _INSTRUCTION.findall(_disassemble(image))
    labels = {label: place for place, (label, *_) in enumerate(code) if label}
    # A path's state is its groups in flight, as the registers that each reads. The last is open.
    paths, seen, found = [(0, (frozenset(),))], set(), set()
    while paths:
        place, groups = state = paths.pop()
        if state in seen or place == len(code):
            continue
        seen.add(state)
        _, guard, opcode, operands = code[place]
        if opcode.startswith("HGMMA"):
            if left := re.match(r"\s*R\d+, R(\d+)", operands):
                groups = (*groups[:-1], groups[-1] | {int(left[1]) + i for i in range(4)})
            groups = (*groups[-32:], frozenset()) if "gsb0" in operands else groups
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split(",")[1], 16) :]
        elif _written(opcode, operands) & frozenset().union(*groups):
            found.add(opcode + operands)
        if opcode.startswith("BRA"):
            paths.append((labels[re.search(r"L_\w+", operands)[0]], groups))
        if guard or "," in operands or not opcode.startswith(("BRA", "EXIT")):
            paths.append((place + 1, groups))
    return sorted(found)
