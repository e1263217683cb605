"""The default extractor: local search from the program as written, or from a greedy selection."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from eggjit.extract.graph import Graph
from eggjit.extract.greedy import greedy
from eggjit.extract.repair import Repairer
from eggjit.extract.selection import Selection

MAX_USERS = 24  # classes that one joint move may touch
MAX_LAYERS = 4  # between an evicted class and the classes that switch
WORK_PER_NODE = 30
MIN_WORK = 50_000


def extract(graph: Graph, start: Mapping[int, int] | None = None) -> dict[int, int]:
    hints = greedy(graph) if start is None else {}
    search = Search(Selection(graph, hints if start is None else start), hints)
    search.run()
    return search.selection.choices()


class Search:
    def __init__(self, selection: Selection, hints: dict[int, int]) -> None:
        self.selection = selection
        self.graph = selection.graph
        self.repairer = Repairer(selection, hints)
        self.dirty = set(selection.choices())
        self.watchers: dict[int, list[int]] = defaultdict(list)
        self.wanted: dict[int, dict[int, float]] = defaultdict(dict)
        self.asking: dict[int, float] = {}
        self.flexible: set[int] = set()

    def run(self) -> None:
        budget = MIN_WORK + WORK_PER_NODE * len(self.graph.owner)
        sel = self.selection
        while self.dirty and self.repairer.work < budget:
            swept = set()
            while self.dirty and self.repairer.work < budget:
                dirty, self.dirty = self.dirty, set()
                swept |= dirty
                for eclass in self._upward(dirty):
                    if len(self.graph.members[eclass]) > 1:
                        self.dirty.discard(eclass)
                        self._improve(eclass)
            wanted, self.wanted = self.wanted, defaultdict(dict)
            for shared, users in wanted.items():
                if len(users) > 1 and sum(users.values()) > self.asking[shared] and self.repairer.work < budget:
                    self._adopt(shared, users)
            for eclass in self._upward(self._evictable(swept)):
                if self.repairer.work < budget:
                    self._evict(eclass)

    def _upward(self, classes: Iterable[int]) -> Iterable[int]:
        refs = self.selection.refs
        return (c for c in sorted(classes, key=self.selection.rank.__getitem__) if refs[c])

    def _improve(self, eclass: int) -> None:
        repair = self.repairer.price(eclass)
        if repair is None:
            self.flexible.discard(eclass)
            return
        self.flexible.add(eclass)
        for seen in repair.seen:
            self.watchers[seen].append(eclass)
        for option in repair.options[:3]:
            if option.regret < 0 or option.unsure:
                self.repairer.apply(eclass, repair, option)
                if self._commit():
                    return
        for option in reversed(repair.options):
            for new in repair.pays_for(option):
                price = repair.terms[new][0]
                if price > option.regret:
                    self.wanted[new][eclass] = price - option.regret
                    self.asking[new] = price

    def _adopt(self, shared: int, users: dict[int, float]) -> None:
        refs = self.selection.refs
        if refs[shared]:
            return
        for user in sorted(users, key=users.__getitem__, reverse=True)[:MAX_USERS]:
            if refs[user] and (repair := self.repairer.price(user)):
                for option in repair.options:
                    if option.regret < 0 if refs[shared] else shared in repair.pays_for(option):
                        self.repairer.apply(user, repair, option)
                        break
        self._commit()

    def _evictable(self, swept: set[int]) -> set[int]:
        sel, children = self.selection, self.graph.children
        found = set()
        layer = swept & self.flexible
        for _ in range(MAX_LAYERS):
            below = {child for c in layer if sel.refs[c] for child in children[sel.node[c]]}
            found |= below
            layer = {c for c in below if c not in self.flexible}
        return {
            c
            for c in found
            if 1 < sel.refs[c] <= MAX_USERS and (children[sel.node[c]] or self.graph.cost[sel.node[c]] > 0)
        }

    def _evict(self, victim: int) -> None:
        sel = self.selection
        doomed = {victim}
        queue = [(user, 1) for user in sel.users(victim)]
        for user, layer in queue:
            if user in doomed or not sel.refs[user] or doomed.isdisjoint(self.graph.children[sel.node[user]]):
                continue
            repair = self.repairer.price(user, doomed) if user in self.flexible else None
            if repair:
                self.repairer.apply(user, repair, repair.options[0])
            elif layer < MAX_LAYERS and len(queue) + sel.refs[user] <= MAX_LAYERS * MAX_USERS:
                doomed.add(user)
                queue += [(above, layer + 1) for above in sel.users(user)]
            else:
                break
        self._commit()

    def _commit(self) -> bool:
        self.repairer.work += len(self.selection.trail)
        changed = self.selection.commit_if_cheaper()
        for eclass in changed:
            if self.selection.refs[eclass] <= 1:
                self.dirty.update(self.watchers.pop(eclass, ()))
            self.dirty.add(eclass)
        return bool(changed)
