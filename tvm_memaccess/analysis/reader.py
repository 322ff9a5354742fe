"""Reads the kernels of a lowered PrimFunc into trees."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx

from ..core.decisions import Refusal
from ..ir import ops
from ..ir.nodes import (
    NOALIAS,
    RINGS,
    STORAGE_SYNC,
    attributes_in,
    calls_in,
    constant,
    is_launch,
    name_of,
    nodes_in,
)
from .expressions import Expressions, Facts, Pointer
from .kernel import (
    Barrier,
    Branch,
    Control,
    Group,
    Kernel,
    Kind,
    Launch,
    Loop,
    Node,
    Scope,
    Step,
    Storage,
    accesses_in,
    walk,
)
from .space import agreement
from .terms import INF, Symbol, Term, apply, negate, symbols_of, term
from .values import checked

_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
BY_HAND_SCOPES = {"hand_threaded": "it is annotated with hand_threaded"} | dict.fromkeys(
    ("async_scope", "async_commit_queue_scope", "async_wait_queue_scope"),
    "it has an asynchronous pipeline of TVM's, which uses cp.async only under tirx.use_async_copy",
)


def read_kernel(func: tirx.PrimFunc, launch: tirx.AttrStmt, earlier: Kernel | None = None) -> Kernel:
    """Raises Refusal if the launch has no fixed block of threads.

    An `earlier` reading of the same launch is returned if the declarations around it have not changed.
    """
    host: list[tirx.Stmt] = []
    noalias = bool(func.attrs.get(NOALIAS))

    def visit(stmt: tirx.Stmt) -> tvm_ffi.WalkResult:
        if not isinstance(stmt, tirx.AttrStmt) and not _computed_on_host(stmt):
            host.append(stmt)
        return tvm_ffi.WalkResult.SKIP if is_launch(stmt) else tvm_ffi.WalkResult.ADVANCE

    tvm_ffi.structural_walk(func.body, ((tirx.AttrStmt, tirx.DeclBuffer, tirx.Bind), visit), order="pre")
    if earlier and (earlier.noalias, earlier.host) == (noalias, host):
        return earlier
    facts = Facts()
    while True:  # Read optimistically, and again for as long as later statements disprove an assumption.
        reader = Reader(facts, launch)
        kernel = reader.kernel(launch, host, noalias)
        if not (reader.trusted.varying & facts.varying or reader.trusted.escaped & facts.escaped):
            return kernel


def _computed_on_host(stmt: tirx.Stmt) -> bool:
    """Whether the statement binds a number by a load or a call. To the kernel, that is a parameter."""
    is_number = isinstance(stmt, tirx.Bind) and ir.is_prim_expr(stmt.var)
    return is_number and bool(nodes_in(stmt.value, ir.TensorLoad, ir.Call))


def _bindings(stmt: tirx.Stmt) -> Iterator[tirx.AttrStmt]:
    """The thread bindings that hold all of the kernel's work, outermost first."""
    if is_launch(stmt):
        yield stmt
    if isinstance(stmt, tirx.AttrStmt):
        yield from _bindings(stmt.body)
    elif isinstance(stmt, tirx.SeqStmt):
        work = [inner for inner in stmt.seq if not _only_declares(inner)]
        if len(work) == 1:
            yield from _bindings(work[0])


def _only_declares(stmt: tirx.Stmt) -> bool:
    match stmt:
        case tirx.AttrStmt():
            return _only_declares(stmt.body)
        case tirx.SeqStmt():
            return all(map(_only_declares, stmt.seq))
        case tirx.Evaluate():
            return isinstance(stmt.value, tirx.IntImm)
    return isinstance(stmt, tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind)


class Reader(Expressions):
    def __init__(self, facts: Facts, root: tirx.AttrStmt) -> None:
        super().__init__(facts)
        self._positions = itertools.count()
        self._volatile: set[Storage] = set()
        self._is_apart = False
        self._bindings = list(_bindings(root))
        self._has_rings = bool(attributes_in(root, RINGS))
        self.copies_by_hand = not calls_in(root, ops.LANDED)  # A pipeline of ours says where each lands.
        axes = {tag: Symbol(tag, 0, 0) for tag in _AXES}
        blocks: float = 1
        grid = []
        for binding in self._bindings:
            var = binding.node.var
            tag = str(binding.node.thread_tag)
            extent = int(binding.value) if isinstance(binding.value, tirx.IntImm) else INF
            if tag in axes and (math.isinf(extent) or axes[tag].expr is not None):
                raise Refusal("unmodelled", f"{tag} has no single constant extent")
            symbol = Symbol(tag, 0, extent - 1, tag not in axes, expr=var, exhaustive=tag in axes)
            self.variables[var] = term(symbol)
            if tag in axes:
                axes[tag] = symbol
            else:
                grid.append(symbol)
                blocks *= extent if tag.startswith("blockIdx") else 1  # Clusters only group the blocks.
        self.launch = Launch(tuple(axes.values()), None if math.isinf(blocks) else int(blocks), tuple(grid))

    def kernel(self, root: tirx.AttrStmt, host: list[tirx.Stmt], noalias: bool) -> Kernel:
        for stmt in host:
            self._nodes(stmt, None)
        (tree,) = self._nodes(root, None)
        nodes = list(walk([tree]))
        for storage in dict.fromkeys(pointer.storage for pointer in self.pointers.values()):
            if storage.shared and storage.root in self.facts.escaped:
                for step in dict.fromkeys(self.unknown_steps):
                    self.step = step
                    self.access(Kind.WRITE, Pointer(storage, term(Symbol("anywhere"))), 1)
        _add_landings([node for node in nodes if isinstance(node, Step)])
        spins = [loop for loop in nodes if isinstance(loop, Loop) and _may_spin(loop, self.facts)]
        for access in accesses_in(spins):
            if access.storage.shared and (access.step.owner in spins or access.node is None):
                self.step = access.step
                self.obstruct("hand-synchronised", "a while loop may wait for another thread")
        for access in accesses_in([tree]):
            if access.storage in self._volatile:  # Threads may poll it.
                self.step = access.step
                self.obstruct("hand-synchronised", f"{access.storage.name} is volatile")
        bindings = [node for node in nodes if isinstance(node, Group) and is_launch(node.stmt)]
        storages = {var: pointer.storage for var, pointer in self.pointers.items()}
        found = storages, _definitions(nodes), self.obstacles
        return Kernel(bindings[0], bindings[-1], self.launch, noalias, *found, host, self.by_hand, spins)

    def _scope_of(self, buffer: ir.Var) -> str:
        """A ring orders its own tiles, so they do not count as shared memory."""
        return "ring" if self._has_rings and buffer.scope() == "shared.dyn" else str(buffer.scope())

    def _begin(self, stmt: tirx.Stmt, parent: Node | None, owner: Control | None = None) -> Step:
        self.step = Step(stmt, parent, next(self._positions), self.guards, owner, is_apart=self._is_apart)
        return self.step

    def _nodes(self, stmt: tirx.Stmt | None, parent: Node | None) -> list[Node]:
        match stmt:
            case None:
                return []
            case tirx.SeqStmt():
                return [node for inner in stmt.seq for node in self._nodes(inner, parent)]
            case tirx.AttrStmt():
                return [self._group(stmt, parent)]
            case tirx.IfThenElse():
                return [self._branch(stmt, parent)]
            case tirx.For() | tirx.While():
                return [self._loop(stmt, parent)]
            case tirx.Evaluate() if not self._is_apart and (barrier := self._barrier(stmt, parent)):
                return [barrier]
        return [self._step(stmt, parent)]

    def _step(self, stmt: tirx.Stmt, parent: Node | None) -> Step:
        step = self._begin(stmt, parent)
        match stmt:
            case tirx.BufferStore():
                self.store(stmt)
            case tirx.Bind():
                self.bind(stmt.var, stmt.value)
            case tirx.Evaluate():
                self.value(stmt.value) if ir.is_prim_expr(stmt.value) else self.pointer(stmt.value)
                if name_of(stmt.value) == ops.BY_HAND:
                    self._is_apart = bool(stmt.value.args[0].value)
            case tirx.AssertStmt():
                self.value(stmt.condition)
            case tirx.AllocBuffer():
                buffer = stmt.buffer
                self.pointers[buffer] = Pointer(Storage(buffer.name, self._scope_of(buffer), buffer), Term())
                if "tirx.volatile" in stmt.annotations:
                    self._volatile.add(self.pointers[buffer].storage)
                    self.facts.varying.add(buffer)
            case tirx.DeclBuffer():
                self.pointers[stmt.buffer] = pointer = self.pointer(stmt.data)
                if self._scope_of(stmt.buffer).startswith("shared") and not pointer.storage.shared:
                    self.obstacles.setdefault("unmodelled", f"{stmt.buffer.name} views an unknown pointer")
            case tirx.Break() | tirx.Continue() | tirx.Return():
                self.obstacles.setdefault("early-exit", "threads may leave a loop or the kernel early")
            case _:
                self.obstacles.setdefault("unmodelled", f"it has a {type(stmt).__name__} statement")
        return step

    def _barrier(self, stmt: tirx.Evaluate, parent: Node | None) -> Barrier | None:
        name = name_of(stmt.value)
        if name == ops.BARRIER:
            words, origin = (str(arg.value) for arg in stmt.value.args)
        elif name == STORAGE_SYNC and stmt.value.args[0].value != "global":
            words, origin = str(stmt.value.args[0].value), "user"
        elif name in ("tirx.cuda.cta_sync", "tirx.cuda.warp_sync"):
            words, origin = ("warp", "fixed") if "warp" in name else ("block", "user")
        else:
            return None
        barrier = Barrier(stmt, parent, Scope.WARP if words == "warp" else Scope.BLOCK, origin)
        if barrier.control < barrier.scope == Scope.WARP and origin == "fixed":
            return None
        if barrier.control < barrier.scope == Scope.BLOCK and words != "all" and origin in ("user", "fixed"):
            barrier.origin = "fixed"
            if any(s in self.launch.threads for guard in self.guards for s in guard.symbols):
                self.obstacles.setdefault("hand-synchronised", "a barrier stands under a test of threadIdx")
                self.by_hand.append(barrier)
                return barrier
            # CUDA requires all threads to reach it, which vouches for conditions that depend on data.
            for node in barrier.ancestors:
                if isinstance(node, Control):
                    node.agreement = Scope.BLOCK
        return barrier

    def _group(self, stmt: tirx.AttrStmt, parent: Node | None) -> Group:
        if is_launch(stmt) and not any(stmt.same_as(binding) for binding in self._bindings):
            raise Refusal("unmodelled", f"{stmt.node.thread_tag} is bound around only part of the kernel")
        if stmt.attr_key in BY_HAND_SCOPES:
            self.obstacles.setdefault("hand-synchronised", BY_HAND_SCOPES[stmt.attr_key])
        group = Group(stmt, parent)
        group.body = self._nodes(stmt.body, group)
        return group

    def _branch(self, stmt: tirx.IfThenElse, parent: Node | None) -> Branch:
        branch = Branch(stmt, parent)
        branch.header = self._begin(stmt, parent, branch)
        branch.condition = condition = self._condition(stmt.condition)
        branch.agreement = agreement(self.launch, condition)
        before = dict(self.scalars)
        with self.assuming(condition):
            branch.body = self._nodes(stmt.then_case, branch)
        then = self.scalars
        self.scalars = before
        with self.assuming(negate(condition)):
            branch.orelse = self._nodes(stmt.else_case, branch)
        self.scalars = {
            storage: {
                key: checked(apply("select", condition, a, b), key[1], [condition, a, b])
                for key, b in contents.items()
                if (a := then[storage].get(key)) is not None
            }
            for storage, contents in self.scalars.items()
            if storage in then
        }
        return branch

    def _condition(self, expr: ir.Expr) -> Term:
        value = self.value(expr)
        return value if value.lo >= 0 and value.hi <= 1 else negate(apply("zero", value))

    def _loop(self, stmt: tirx.For | tirx.While, parent: Node | None) -> Loop:
        loop = Loop(stmt, parent)
        inside = nodes_in(stmt.body, tirx.BufferStore, tirx.DeclBuffer) if self.scalars else []
        stored = (store.buffer for store in inside if isinstance(store, tirx.BufferStore))
        changing = {self.pointers[b].storage for b in stored if b in self.pointers}
        # A view that the loop itself declares could be of any register.
        if any(view.buffer.scope() == "local" for view in inside if isinstance(view, tirx.DeclBuffer)):
            changing.update(self.scalars)
        kept = {s: contents for s, contents in self.scalars.items() if s not in changing}
        self.scalars = dict(kept)

        # The condition is read anew in every iteration, so what it loads changes with the counter.
        name = stmt.loop_var.name if isinstance(stmt, tirx.For) else "while"
        loop.counter = counter = Symbol(name, 0, INF, True)
        counter.loops.add(counter)
        loop.header = self._begin(stmt, loop, loop)
        if isinstance(stmt, tirx.While):
            running = self._condition(stmt.condition)
            loop.trips = term(Symbol("trips", 0, INF))
            loop.agreement = agreement(self.launch, running)
        else:
            if stmt.step is not None and constant(stmt.step) != 1:
                raise Refusal("unmodelled", f"loop {counter.name} has a step")
            start = self.value(stmt.min)
            loop.trips = self.value(stmt.extent)
            counter.hi = max(loop.trips.hi - 1, 0)
            counter.expr = stmt.loop_var - stmt.min
            counter.exhaustive = True  # With the guard below.
            self.define(stmt.loop_var, start + term(counter))
            running = apply("nonneg", loop.trips - term(counter) - 1)
            loop.agreement = agreement(self.launch, loop.trips)
        with self.assuming(running):
            loop.body_guards = self.guards
            loop.body = self._nodes(stmt.body, loop)
        loop.body.append(replace(loop.header, position=next(self._positions)))
        self.scalars = kept
        return loop


def _add_landings(steps: list[Step]) -> None:
    """Any copy that the user started, in any iteration, may land at any of the waits."""
    issues = [access for step in steps for access in step.accesses if access.phase == "issue"]
    waits = [step for step in steps if name_of(getattr(step.stmt, "value", None)) == ops.WAIT]
    for issue in issues:
        symbols = symbols_of([issue.pattern.address, *issue.pattern.guards])
        earlier = {s: term(Symbol(s.name, s.lo, s.hi)) for s in symbols if s.loops}
        pattern = issue.pattern.substitute(earlier)
        landing = replace(issue, pattern=pattern, elements=pattern, node=None, element=None, phase="landing")
        for wait in waits:
            wait.accesses.append(replace(landing, step=wait))


def _may_spin(loop: Loop, facts: Facts) -> bool:
    """Whether a while loop that threads leave at different times looks at memory that others change."""
    if not isinstance(loop.stmt, tirx.While) or loop.agreement == Scope.BLOCK:
        return False
    polled = (a.storage for a in loop.header.accesses)
    through_pointers = (a.storage for a in accesses_in([loop]) if a.node is None and not a.collective)
    polls = any(s.shared or (s.is_global and s.root in facts.varying) for s in polled)
    return polls or any(s.shared or s.is_global for s in through_pointers)


def _definitions(nodes: list[Node]) -> dict[ir.Var, Step]:
    """The step that defines each variable, and each scalar register that has only one store."""
    steps = [node for node in nodes if isinstance(node, Step)]
    writes = Counter(access.storage.root for step in steps for access in step.accesses if access.writes)
    found = {s.stmt.var: s for s in steps if isinstance(s.stmt, tirx.Bind) and ir.is_prim_expr(s.stmt.var)}
    for allocation, store in itertools.pairwise(steps):
        if isinstance(allocation.stmt, tirx.AllocBuffer) and isinstance(store.stmt, tirx.BufferStore):
            buffer = allocation.stmt.buffer
            scalar = buffer.scope() == "local" and all(constant(n) == 1 for n in buffer.shape)
            if scalar and store.stmt.buffer.same_as(buffer) and store.parent is allocation.parent:
                found |= {buffer: store} if writes[buffer] == 1 else {}
    return found
