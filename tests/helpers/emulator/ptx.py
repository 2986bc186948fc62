"""Parses the PTX of the CuTe DSL kernels, whose grids and blocks have one dimension."""

import re
from typing import NamedTuple

CLUSTER_SPECIALS = ("%cluster_ctarank", "%cluster_nctarank", "%clusterid.x", "%nclusterid.x")
# In the order in which `run_cluster` of runtime.cpp sets them.
SPECIALS = ("%tid.x", "%laneid", "%ctaid.x", "%ntid.x", "%nctaid.x", *CLUSTER_SPECIALS)
CONSTANTS = {"%tid.y": "0", "%tid.z": "0", "%ntid.y": "1", "__dynamic_shmem__0": "1024"}
UNSET = 0x7FC0DEAD7FC0DEAD
STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")


class Instruction(NamedTuple):
    opcode: str
    guard: int  # or -1
    negated: bool
    operands: list  # registers; for a branch, its target


class Kernel:
    def __init__(self, name, parameters, body):
        self.name = name
        declared = re.findall(r"\.[bfsu](\d+) (?:\.ptr.* )?(\w+)(?:\[(\d+)\])?", parameters)
        self.parameter_sizes = [int(bits) // 8 * int(count or 1) for bits, _, count in declared]
        self._slots = {name: slot for slot, name in enumerate([*SPECIALS, *(name for _, name, _ in declared)])}
        self.registers = [0] * len(self._slots)
        self.instructions = []
        self._parse(body)

    def _parse(self, body):
        # Inline assembly repeats its labels, each time within braces. Its registers never outlive those.
        scopes, labels, branches = [], {}, []
        for index, (brace, label, statement) in enumerate(STATEMENT.findall(body)):
            if brace:
                scopes = [*scopes, index] if brace == "{" else scopes[:-1]
            elif label:
                labels[scopes[-1], label] = len(self.instructions)
            elif not statement.startswith("."):
                negated, guard, opcode, rest = re.fullmatch(r"(?s)(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", statement).groups()
                operands = [] if opcode.startswith("bra") else self._operands(rest)
                if opcode.startswith("bra"):
                    branches.append((operands, scopes, rest.strip()))
                elif opcode.startswith("mov") and "{" in rest:
                    opcode = opcode.replace("mov", "unpack" if rest.startswith("{") else "pack")
                elif opcode.endswith(".pred"):
                    operands = self._operands(re.sub(r"-1\b", "1", rest))
                self.instructions.append(
                    Instruction(opcode, self._slot(guard) if guard else -1, bool(negated), operands)
                )
        for operands, within, label in branches:
            operands.append(next(labels[scope, label] for scope in within[::-1] if (scope, label) in labels))

    def _operands(self, text):
        text = re.sub(r"\[\s*([^\s+,\]]+)\s*(?:\+\s*(-?\w+))?", lambda match: f"{match[1]}, {match[2] or 0}", text)
        return [self._slot(CONSTANTS.get(word, word)) for word in re.findall(r"[-%\w.]+", text)]

    def _slot(self, word):
        if word not in self._slots:
            if re.fullmatch(r"%\w+\.[yz]", word):
                raise NotImplementedError(f"the emulator lacks {word}")
            self._slots[word] = len(self.registers)
            number = re.fullmatch(r"-?\d\w*", word)
            self.registers.append(int(re.sub("^0f", "0x", word).rstrip("U"), 0) % 2**64 if number else UNSET)
        return self._slots[word]


def parse(text):
    text = re.sub(r"//.*", "", text)
    return [
        Kernel(*match) for match in re.findall(r"(?s)\.entry (\w+)\((.*?)\)[^{]*(\{.*?\})\s*(?=\.visible|\0|$)", text)
    ]
