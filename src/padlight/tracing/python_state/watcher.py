"""The Python state that a step can reach: found while it runs, compared afterwards, and put back as it was.

Before a function starts, all that its code can name is looked up, from its globals, its closure and the objects that
were there before the step. The user's names are tried on every such object. A library's are tried on what its function
is given, names itself, or gets back from a call.
"""

import functools
import gc
import sys
import traceback
import types
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Collection, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor

from padlight import compat
from padlight.batching.schema.trees import map_leaves
from padlight.compat import patches
from padlight.compat.registry import is_patched
from padlight.lowering.counts import pin
from padlight.lowering.frames import (
    LOADS_MODULE,
    is_called_by_user,
    is_library,
    is_part_of_step,
    is_tracer,
    on_each_call,
    origin_of,
)
from padlight.lowering.scripts import ScriptState
from padlight.tracing.python_state.names import ALL, Names, imported_by, names_in, names_in_getter
from padlight.tracing.python_state.objects import (
    ATOMS,
    CACHE,
    GETTERS,
    SEQUENCES,
    WHOLES,
    classes_of,
    contents_of,
    holders_of,
    is_a,
    is_keyed_by_tensor,
    is_scope,
    is_unchanged,
    module_of,
    parts_of,
    same_contents,
    set_contents,
)
from padlight.tracing.python_state.slots import ABSENT, Attributes, Identity, Read, Slot, Write
from padlight.tracing.python_state.stand_ins import StandIns
from padlight.tracing.python_state.unseen import BY_TENSOR, SEEDING, Problem, Refusing, is_stream, problem_of
from padlight.utils.patching import assigned

_BY_USER = "<user>"  # Among the names that were tried on an object, it says that the user's code can reach it.
# Their globals decide nothing in a step. Those of the last are empty between steps.
_WITHOUT_SETTINGS = ("padlight.", "copy.", "copyreg.", "contextlib.", "torch.nn.utils.parametrize.")
_INTERNALS = {
    f"__{name}__"
    for name in ("builtins", "class", "dict", "doc", "init", "loader", "module", "name", "spec", "weakref")
}
_DEPTH = 3  # How far a library's function is taken to look into what the step has made, such as `kwargs`.


class _Known(NamedTuple):
    value: Any
    label: str
    tried: Set[str]
    kind: type  # From before the step.
    found: Set[str]  # Those of `tried` that it has.
    visits: Set[Tuple[Names, bool]]


class Watcher:
    """Finds the Python state that a step can reach, notices what the step changes, and puts it back.

    Attributes:
        reads: By the identity of each slot that was named.
        guarded_only: The identities of the slots in a library's modules and classes, which are left as they are.
        containers: By id, each one that was reached, with its contents from before and its label.
        known: By id, the objects that were there before the step.
        classes: The classes of those objects, each with the names that it had, and those that were tried on it.
        caches: The user's functions with an ``lru_cache``, each with its misses so far and its label.
        tensors: By id, each one that was found, with its label and its attributes from before.
        names: All that the user's code names.
    """

    def __init__(self, model: torch.nn.Module, stand_ins: StandIns) -> None:
        self.model = model
        self.stand_ins = stand_ins
        self.reads: Dict[Identity, Read] = {}
        self.guarded_only: Set[Identity] = set()
        self.given: Dict[Identity, Any] = {}  # The stand-in in a slot.
        self.containers: Dict[int, Tuple[Any, Any, str]] = {}
        self.known: Dict[int, _Known] = {}
        self.classes: Dict[type, Tuple[Set[str], Set[str]]] = {}
        self.caches: List[Tuple[Any, int, str]] = []
        self.tensors: Dict[int, Tuple[Tensor, str, Dict[str, Any]]] = {}
        self.names: Names = frozenset()
        self.named: Set[str] = set()  # By any code.
        self.generators: List[Tuple[torch.Generator, Tensor]] = []
        self.functions: Dict[types.CodeType, List[types.FunctionType]] = {}
        self.started: Dict[types.CodeType, bool] = {}  # Whether it is the user's.
        self.scopes: Set[Tuple[types.CodeType, int]] = set()
        self.patches = ExitStack()
        for name, module in model.named_modules():
            self._meet(module, f"self.{name}".rstrip("."))

    def reach(self, value: object, label: str) -> None:
        """Note an object that is older than the step."""
        self._follow(value, label, self.names, by_user=True)

    def guard_item(self, holder: object, key: str, label: str) -> None:
        """Note a read from compiled code's state, for which nothing can stand in."""
        slot = Slot(holder, key)
        self.reads[slot.identity] = Read(slot, slot.get(), label)
        self.guarded_only.add(slot.identity)

    def notice(self, frame: types.FrameType) -> Optional[Callable[[object], None]]:
        """Look up what a function that starts can name. Returns what looks into its result for its caller."""
        code, origin = frame.f_code, origin_of(frame)
        if code.co_name == LOADS_MODULE:
            if is_called_by_user(traceback.walk_stack(frame)):
                self.stand_ins.before_importing(frame.f_locals["name"])
            return None
        if origin != "tracer":
            for function, misses, label in self.caches:
                if getattr(function.__wrapped__, "__code__", code) is code and function.cache_info().misses > misses:
                    self.stand_ins.before_caching(function, label)
            if (code, id(frame.f_globals)) not in self.scopes:
                self._start(frame, origin == "user")
            if origin != "user":
                given, names = list(frame.f_locals.values()), names_in(code)
                stock = frame.f_locals.get("stock")  # What a replacement stands in for may read more than it does.
                names = names | names_in(stock.__code__) if type(stock) is types.FunctionType else names
                words = [value for value in given if type(value) is str] if "__dict__" in names else []
                self.named.update(words)
                self._look_into(given, names.union(words), by_user=False)
        caller = frame.f_back
        return None if caller is None or origin_of(caller) == "tracer" else functools.partial(self.returned, caller)

    def returned(self, caller: types.FrameType, value: object, *further: str) -> None:
        """Look into a value that a running function has got hold of, for its own names and ``further`` ones."""
        by_user = origin_of(caller) == "user"
        names = self.names if by_user else names_in(caller.f_code)
        self.named.update(further)
        if is_a(value, (types.ModuleType, type)) and (by_user or further):
            self._follow(value, getattr(value, "__name__", ""), names.union(further), by_user)
        elif further or not by_user:
            self._look_into([value], names.union(further), by_user)

    def writes(self) -> Iterator[Write]:
        owners = self._owners()
        for container, before, label in self.containers.values():
            if isinstance(container, dict):
                for key in self._written_keys(container, before, owners.get(id(container))):
                    slot = Slot(container, key if type(key) is str else map_leaves(pin, key))
                    if self._has_changed(slot, before.get(slot.key, ABSENT)):
                        read = self.reads.get(slot.identity)
                        yield Write(slot, slot.get(), f"{label}.{slot.key}" if read is None else read.label)
            elif isinstance(container, SEQUENCES) and len(container) == len(before):
                slots = (Slot(container, index) for index in range(len(before)))
                yield from (
                    Write(s, s.get(), f"{label}[{s.key}]") for s in slots if self._has_changed(s, before[s.key])
                )
            elif not same_contents(container, before):
                yield Write(None, contents_of(container), label, container)
        for read in self._loose_reads():
            if self._has_changed(read.slot, read.value):
                yield Write(read.slot, read.slot.get(), read.label)

    def changed_tensor_attributes(self) -> Iterator[str]:
        """Yield the label of each Python attribute that the step has set on a tensor."""
        for tensor, label, before in self.tensors.values():
            for name in self.names.intersection(vars(tensor)):
                if self._has_changed(Slot(vars(tensor), name), before.get(name, ABSENT)):
                    yield f"{label}.{name}"

    def changed_classes(self) -> List[_Known]:
        """The layers that the step has given another class."""
        layers = (known for known in self.known.values() if is_a(known.value, torch.nn.Module))
        return [known for known in layers if type(known.value) is not known.kind]

    def sought(self) -> Dict[int, Set[str]]:
        """By the id of an object's own dictionary, the names that were tried on it, unless those may be any."""
        return {key: tried for key, tried in self._owners().items() if ALL not in tried}

    def reached(self) -> Set[int]:
        """The ids of the objects that the step itself can get hold of, and not only of their stand-ins."""
        return {*self.known, *(id(read.value) for key, read in self.reads.items() if key not in self.given)}

    def held(self, slot: Slot) -> Any:
        """Return what the step found in ``slot``: its stand-in if it got one, and otherwise its earlier value."""
        return self.given.get(slot.identity, self._before(slot))

    def restore(self, spared: Collection[int] = ()) -> None:
        self.patches.close()
        for generator, state in self.generators:
            generator.set_state(state)
        for known in self.changed_classes():
            if id(vars(known.value)) not in spared:
                known.value.__class__ = known.kind
        in_spared = (self.reads[key] for key in self.given if id(self.reads[key].slot.holder) in spared)
        for read in (*self._loose_reads(), *in_spared):
            if read.slot.get() is not read.value:
                read.slot.set(read.value)
        owners = self._owners()
        for key, (container, before, _) in self.containers.items():
            if key not in spared and not same_contents(container, before):
                if key in owners:
                    for name in self._written_keys(container, before, owners[key]):
                        Slot(container, name).set(before.get(name, ABSENT))
                else:
                    set_contents(container, before)

    def _owners(self) -> Dict[int, Set[str]]:
        known = (each for each in self.known.values() if not is_a(each.value, types.ModuleType))
        return {
            id(own): each.tried for each in known for own in holders_of(each.value)[-1:] if id(own) not in self.known
        }

    def _written_keys(self, container: Dict[Any, Any], before: Dict[Any, Any], tried: Optional[Set[str]]) -> List[Any]:
        """Return the keys that the step may have set. Only another thread can change one that it does not name."""
        keys = list({**before, **container})
        return keys if tried is None or ALL in tried else [key for key in keys if key in self.named]

    def _loose_reads(self) -> Iterator[Read]:
        """Yield the reads outside any container, and the attributes that a class of the user's has gained."""
        for key, read in self.reads.items():
            if id(read.slot.holder) not in self.containers and key not in self.guarded_only and not is_patched(*key):
                yield read
        for kind, (before, _) in self.classes.items():
            for name in self.named.intersection(vars(kind)) - before:
                if not is_library(kind.__module__) and not is_patched(id(kind), name):
                    yield Read(Slot(Attributes(kind), name), ABSENT, f"{kind.__name__}.{name}")

    def _has_changed(self, slot: Slot, before: object) -> bool:
        return not is_unchanged(self.given.get(slot.identity, before), slot.get())

    def _start(self, frame: types.FrameType, by_user: bool) -> None:
        code, scope = frame.f_code, frame.f_globals
        self.scopes.add((code, id(scope)))
        self.started[code] = by_user
        names = names_in(code)
        self.named.update(names)
        if by_user:
            names = self.names = self.names | names
            for each in (*imported_by(frame), *map(type, frame.f_locals.values())):
                self.reach(each, each.__name__)  # type: ignore[attr-defined]
        for name in _BY_NAME.keys() & code.co_names:
            if name not in scope or is_patched(id(scope), name):
                self.patches.enter_context(patches.SHADOWS.global_name(scope, name, _BY_NAME[name]))
        has_settings = by_user or not f"{scope['__name__']}.".startswith(_WITHOUT_SETTINGS)
        own = code.co_names if has_settings else ()
        for name in list(scope) if by_user and "globals" in own else own:
            holder = frame.f_builtins if name in frame.f_builtins and name not in scope else scope
            if not name.startswith("__") and (by_user or name in holder):
                self._read(Slot(holder, name), name, names, by_user)
        for function in self.functions.get(code, ()):
            self._open(function)
        if by_user and code.co_freevars and code not in self.functions:
            self._find_closure(code)
        if by_user:
            self._spread()

    def _find_closure(self, code: types.CodeType) -> None:
        """Search for the closure of a function that the step neither made nor reached, such as a backward hook."""
        if code.co_freevars == ("__class__",) or any(code in outer.co_consts for outer in self.started):
            return
        functions = [each for each in gc.get_referrers(code) if is_a(each, types.FunctionType)]
        self.stand_ins.refuse(
            None if functions else Problem("it calls {}, whose closure cannot be found"), code.co_name
        )
        for function in functions:
            self._register(function)

    def _spread(self) -> None:
        """Try the user's names on all that is known. A library's module is left out until the user's code has it."""
        for known in list(self.known.values()):
            if not is_a(known.value, types.ModuleType) or _BY_USER in known.tried:
                self._try(known.value, self.names, by_user=True)
        for tensor, label, _ in list(self.tensors.values()):
            self._try_tensor(tensor, label)

    def _look_into(self, values: Collection[object], names: Names, by_user: bool, depth: int = _DEPTH) -> None:
        for value in values:
            if id(value) in self.known:
                self._try(value, names, by_user)
            elif depth and not is_a(value, (*ATOMS, Tensor, type, types.ModuleType, Refusing)):
                if is_a(value, (list, tuple, dict)):
                    inner = gc.get_referents(value)
                else:
                    inner = [own[name] for own in holders_of(value)[-1:] for name in names.intersection(own)]
                self._look_into(inner, names, by_user, depth - 1)

    def _follow(self, value: object, label: str, names: Names, by_user: bool) -> None:
        self._meet(value, label)
        self._try(value, names, by_user)
        if not by_user and not is_a(value, types.ModuleType):
            self._try(value, self.names, by_user=True)

    def _meet(self, value: Any, label: str) -> None:
        if is_a(value, ATOMS) or value is ABSENT or id(value) in self.known or id(value) in self.tensors:
            return
        if is_a(value, Tensor):
            self.tensors[id(value)] = value, label, dict(vars(value))
            self._try_tensor(value, label)
            return
        module = module_of(value)
        if is_a(value, types.FunctionType):
            self._register(value)
        if is_a(value, (types.FunctionType, CACHE)) and is_library(module):
            self._meet(getattr(value, "__wrapped__", None), label)
            return
        is_ours = is_tracer(module) and not is_a(value, (torch.nn.Module, torch.Generator))
        if is_ours or is_stream(value) or is_a(value, Refusing) or (is_a(value, type) and not classes_of(value)):
            return
        if is_a(value, types.BuiltinFunctionType) and not any(each is not None for each in parts_of(value)):
            return
        self.stand_ins.refuse(BY_TENSOR if is_keyed_by_tensor(value, self.stand_ins.copies.made) else None, label)
        self.known[id(value)] = _Known(value, label, set(), type(value), set(), set())
        if is_a(value, (dict, *WHOLES, *SEQUENCES)) and value is not sys.modules and not is_scope(value):
            self._keep(value, label)
        if is_a(value, torch.Generator):
            self.generators.append((value, value.get_state()))
        if is_a(value, CACHE):
            self.caches.append((value, value.cache_info().misses, label))
        for holder in holders_of(value) if not is_a(value, types.ModuleType) else ():
            self._keep(holder, label)
        for kind in classes_of(value):
            if kind not in self.classes:
                self.classes[kind] = set(vars(kind)), set()
                # Python calls special methods without naming them.
                for name, member in list(vars(kind).items()):
                    if name.startswith("__") and is_a(member, (types.FunctionType, CACHE)):
                        self._meet(member, f"{kind.__name__}.{name}")

    def _keep(self, container: object, label: str) -> None:
        if id(container) not in self.containers:
            self.containers[id(container)] = container, contents_of(container), label

    def _register(self, function: types.FunctionType) -> None:
        """Note a function, whose closure is opened when its code starts, as a frame does not show its cells."""
        same_code = self.functions.setdefault(function.__code__, [])
        if function not in same_code:
            same_code.append(function)
            if function.__code__ in self.started:
                self._open(function)

    def _open(self, function: types.FunctionType) -> None:
        code = function.__code__
        by_user = self.started[code]
        names = self.names if by_user else names_in(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name != "__class__":
                self._read(Slot(Attributes(cell), "cell_contents"), name, names, by_user)
        if by_user and (function.__defaults__ or function.__kwdefaults__):
            label = f"a default of {function.__qualname__}"
            self.stand_ins.refuse(problem_of(function.__defaults__), label)
            self.reach((function.__defaults__, function.__kwdefaults__), label)

    def _read(self, slot: Slot, label: str, names: Names, by_user: bool, owner: object = None) -> None:
        key = slot.identity
        if key not in self.reads:
            read = self.reads[key] = Read(slot, self._before(slot), label)
            if is_patched(*key):
                self.guarded_only.add(key)
            elif slot.get() is read.value:
                self._stand_in(read, owner)
        value = self.given.get(key, self.reads[key].value)
        if key not in self.given or is_a(value, Tensor):
            self._follow(value, label, names, by_user)

    def _stand_in(self, read: Read, owner: object) -> None:
        slot, key, holder = read.slot, read.slot.identity, read.slot.holder
        if is_scope(holder):
            is_shared = is_library(holder["__name__"]) and sys.modules.get(holder["__name__"]) is not None
        else:
            is_shared = is_a(holder, Attributes) and is_a(holder.owner, type) and is_library(holder.owner.__module__)
        given = self.stand_ins.choose(read, owner, is_shared)
        if given is not read.value:
            self.given[key] = given
        if is_shared and (given is read.value or is_scope(holder)):
            self.guarded_only.add(key)
        if given is not read.value and key in self.guarded_only:
            self.patches.enter_context(patches.UNSEEN_STATE.global_name(holder, slot.key, given))
        elif given is not read.value:
            slot.set(given)

    def _before(self, slot: Slot) -> Any:
        if id(slot.holder) not in self.containers:
            return slot.get()
        return Slot(self.containers[id(slot.holder)][1], slot.key).get()

    def _try(self, value: Any, names: Names, by_user: bool) -> None:
        known = self.known.get(id(value))
        inherited = names
        if known is not None and ALL in names:
            inherited = names if by_user else names - {ALL}
            names = names if _may_be_read_whole(value, by_user) else names - {ALL}
        if known is None or (inherited, by_user) in known.visits:
            return
        known.visits.add((inherited, by_user))
        fresh, is_first, label = names - known.tried, not known.tried, known.label
        known.tried.update(names, ["", _BY_USER] if by_user else [""])
        if id(value) in self.containers and is_a(value, (dict, *SEQUENCES)):
            before = self.containers[id(value)][1]
            for key in before if is_a(value, dict) else range(len(before)):
                if is_first or not is_a(before[key], (*ATOMS, Tensor)):
                    self._read(Slot(value, key), f"{label}[{key!r}]", inherited, by_user)
        for part in parts_of(value) if value is not sys.modules else ():
            self._follow(part, label, inherited, by_user)
        if is_first and is_a(value, GETTERS):
            self.names = self.names | names_in_getter(value)
            self._spread()
        if is_a(value, torch.Generator) and fresh & {"manual_seed", "initial_seed", "set_state"}:
            self.stand_ins.refuse(SEEDING, label)
        is_table = is_a(value, dict) and id(value) not in self.containers
        holders = [value] if is_table else holders_of(value)
        if is_a(value, types.SimpleNamespace) or ALL in fresh:
            fresh = fresh.union(_every_name(value, holders))
        # One that was tried before may now lead further, as `fit_loop` does to the step and then to the epoch.
        for name in fresh.union(known.found if ALL in names else known.found & names):
            holder = next((holder for holder in holders if name in holder), None)
            if holder is not None and name not in _INTERNALS:
                known.found.add(name)
                self._read(Slot(holder, name), f"{label}.{name}", inherited, by_user, value)
            elif holder is None and is_a(value, types.ModuleType) and not is_library(value.__name__):
                self._read(Slot(holders[-1], name), f"{label}.{name}", inherited, by_user)
            elif holder is None and (compiled := compat.compiled_part_with(value, name)) is not None:
                self.guard_item(ScriptState(compiled), name, f"{label}.{name}")
            self._try_classes(known, name, inherited, by_user)

    def _try_classes(self, known: _Known, name: str, names: Names, by_user: bool) -> None:
        """Look ``name`` up in every class of an object, since ``super()`` passes the first by."""
        value, label = known.value, known.label
        for kind in classes_of(value):
            self.classes[kind][1].add(name)
            if name not in vars(kind) or name in _INTERNALS:
                continue
            if not is_a(vars(kind)[name], (types.FunctionType, property, *ATOMS)):
                known.found.add(name)
            if not is_a(vars(kind)[name], types.MemberDescriptorType):
                self._read(Slot(Attributes(kind), name), f"{kind.__name__}.{name}", names, by_user)
            elif not is_a(value, type):
                self._read(Slot(Attributes(value), name), f"{label}.{name}", names, by_user)

    def _try_tensor(self, tensor: Tensor, label: str) -> None:
        for name in self.names.intersection(self.tensors[id(tensor)][2]):
            self._follow(vars(tensor).get(name), f"{label}.{name}", self.names, by_user=True)


def _may_be_read_whole(value: object, by_user: bool) -> bool:
    """Whether ``vars`` or the like may read all of ``value``. Torch and Lightning use it for single names."""
    if is_a(value, torch.nn.Module):
        return by_user
    if is_a(value, (type, types.ModuleType)):
        return by_user and not is_library(module_of(value))
    return not module_of(value).startswith(("lightning.", "pytorch_lightning.", "padlight."))


def _every_name(value: object, holders: List[Dict[str, Any]]) -> List[str]:
    members = [(name, each) for kind in classes_of(value) for name, each in vars(kind).items()]
    slots = [name for name, each in members if is_a(each, types.MemberDescriptorType)]
    constants = [name for name, each in members if is_a(value, type) and not hasattr(each, "__get__")]
    hidden = "_" if is_a(value, torch.nn.Module) else ("__", "_abc_")
    names = [*(name for holder in holders for name in holder), *slots, *constants]
    return [name for name in names if type(name) is str and not name.startswith(hidden)]


_WATCHER: ContextVar[Optional[Watcher]] = ContextVar("padlight_watcher", default=None)


@contextmanager
def watching(model: torch.nn.Module, stand_ins: StandIns, spared: Collection[int] = ()) -> Iterator[Watcher]:
    """Watch Python state in a block, and then restore it, except in the containers whose ids are ``spared``."""
    watcher = Watcher(model, stand_ins)
    try:
        with assigned(_WATCHER, watcher):
            yield watcher
    finally:
        watcher.restore(spared)


def _noting_name(builtin: Callable[..., object]) -> Callable[..., object]:
    def by_name(owner: object, name: str, /, *rest: object) -> object:
        watcher, caller = _WATCHER.get(), sys._getframe(1)
        if watcher is not None and type(name) is str and is_part_of_step(caller):
            with on_each_call(None):
                watcher.returned(caller, owner, name)
        return builtin(owner, name, *rest)

    return by_name


_BY_NAME = {each.__name__: _noting_name(each) for each in (getattr, hasattr, setattr, delattr)}  # type: ignore[arg-type]
