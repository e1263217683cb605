"""The default extractor: local search from the program as written, or from a greedy selection.

There are three moves. Each is made on the selection itself, and kept only if the exact total falls.

- Improve: one class takes another node, with a new subtree under it if it needs one.
- Adopt: several classes switch to nodes that share a new class, which none of them could pay for alone.
- Evict: every user of a shared class switches away from it, since nothing is saved until the last one has.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from eggjit.extract.graph import Graph, total_cost
from eggjit.extract.greedy import greedy
from eggjit.extract.repair import Repairer
from eggjit.extract.selection import TIE, Selection

MAX_TRIES = 3  # of one class's options; their prices are estimates, so the first may not be the one that saves
MAX_USERS = 24  # classes that one joint move may touch
MAX_LAYERS = 4  # between an evicted class and the classes that switch
MIN_BID = 0.5  # of a new class's cost; bids run low, since the bidders often share other new classes too
# The budget counts nodes visited, not seconds, so that the result is the same on every machine.
WORK_PER_NODE = 30
MIN_WORK = 50_000


def extract(graph: Graph, start: Mapping[int, int] | None = None) -> dict[int, int]:
    """A cheap acyclic selection, as class -> node, that costs no more than `start` or the greedy one.

    `start` is the program as written, and comes back unchanged unless something is cheaper. Raises ValueError if it
    is not a selection, or if none exists.
    """
    bottom_up = greedy(graph, favoured=start.values() if start else ())
    if start is not None:
        found = Search(graph, start, hints={}).run()
        cost = total_cost(graph, found)
        if total_cost(graph, bottom_up) >= cost - TIE * abs(cost):
            return found
    return Search(graph, bottom_up, hints=bottom_up).run()


class Search:
    def __init__(self, graph: Graph, start: Mapping[int, int], hints: dict[int, int]) -> None:
        self.graph = graph
        self.selection = Selection(graph, start)
        self.repairer = Repairer(self.selection, hints)
        self.budget = MIN_WORK + WORK_PER_NODE * len(graph.owner)
        self.gamble_budget = self.budget // 4
        self.dirty = set(self.selection.choices())  # classes to price again
        self.watchers: dict[int, list[int]] = defaultdict(list)  # class -> the classes whose prices depend on it
        self.flexible: set[int] = set()  # classes that had an acyclic alternative when last priced
        self.bids: dict[int, dict[int, float]] = defaultdict(dict)  # new class -> user -> its gain if that were free
        self.asking: dict[int, float] = {}  # new class -> what it costs to bring to life

    def run(self) -> dict[int, int]:
        """Improve until nothing changes, then try the joint moves, and repeat. The first sweep always completes."""
        while self.dirty and self._has_budget():
            swept = set()
            while self.dirty and self._has_budget():
                dirty, self.dirty = self.dirty, set()
                swept |= dirty
                for eclass in self._upward(dirty):
                    if len(self.graph.members[eclass]) > 1:
                        self.dirty.discard(eclass)
                        self._improve(eclass)
            bids, self.bids = self.bids, defaultdict(dict)
            for shared, users in bids.items():
                if len(users) > 1 and sum(users.values()) > MIN_BID * self.asking[shared] and self._has_budget():
                    self._adopt(shared, users)
            for eclass in self._upward(self._evictable(swept)):
                if self._has_budget():
                    self._evict(eclass)
        return self.selection.choices()

    def _has_budget(self) -> bool:
        return self.repairer.work < self.budget

    def _upward(self, classes: Iterable[int]) -> Iterable[int]:
        """Children first, skipping the classes that have died by the time their turn comes."""
        refs = self.selection.refs
        return (eclass for eclass in sorted(classes, key=self.selection.rank.__getitem__) if refs[eclass])

    def _improve(self, eclass: int) -> None:
        """Switch one class if that saves. If not, have it bid for the new classes that stood in the way."""
        repair = self.repairer.price(eclass)
        if repair is None:
            self.flexible.discard(eclass)
            return
        self.flexible.add(eclass)
        for seen in repair.seen:
            self.watchers[seen].append(eclass)
        for option in repair.options[:MAX_TRIES]:
            # An unsure option is a gamble that can release, and then restore, all of a deep graph below it.
            gamble = option.regret >= 0
            if not gamble or (option.unsure and self.gamble_budget > 0):
                self.repairer.apply(eclass, repair, option)
                if gamble:
                    self.gamble_budget -= len(self.selection.trail)
                if self._commit():
                    return
        for option in reversed(repair.options):  # the cheapest option bids last, and its bid stands
            for new in repair.pays_for(option):
                price = repair.terms[new][0]
                if price > option.regret:
                    self.bids[new][eclass] = price - option.regret
                    self.asking[new] = price

    def _adopt(self, shared: int, users: dict[int, float]) -> None:
        """The highest bidder brings `shared` to life at a loss, and the others follow if they then gain."""
        refs = self.selection.refs
        if refs[shared]:
            return
        for user in sorted(users, key=users.__getitem__, reverse=True)[:MAX_USERS]:
            if refs[user] and (repair := self.repairer.price(user)):
                for option in repair.options:
                    if (option.regret < 0) if refs[shared] else (shared in repair.pays_for(option)):
                        self.repairer.apply(user, repair, option)
                        break
        self._commit()

    def _evictable(self, swept: set[int]) -> set[int]:
        """The shared classes that might be worth losing, a few layers below the classes that could do without them."""
        refs, chosen, children = self.selection.refs, self.selection.node, self.graph.children
        found = set()
        layer = swept & self.flexible
        for _ in range(MAX_LAYERS):
            below = {child for eclass in layer if refs[eclass] for child in children[chosen[eclass]]}
            found |= below
            layer = below - self.flexible
        shared = (eclass for eclass in found if 1 < refs[eclass] <= MAX_USERS)
        return {eclass for eclass in shared if children[chosen[eclass]] or self.graph.cost[chosen[eclass]] > 0}

    def _evict(self, victim: int) -> None:
        """Each user takes its cheapest node that avoids `victim`. One that has none must go too, so its users move."""
        selection = self.selection
        doomed = {victim}
        queue = [(user, 1) for user in selection.users(victim)]
        for user, layer in queue:
            children = self.graph.children[selection.node[user]]
            if user in doomed or not selection.refs[user] or doomed.isdisjoint(children):
                continue
            repair = self.repairer.price(user, doomed) if user in self.flexible else None
            if repair:
                self.repairer.apply(user, repair, repair.options[0])
            elif layer < MAX_LAYERS and len(queue) + selection.refs[user] <= MAX_LAYERS * MAX_USERS:
                doomed.add(user)
                queue += [(above, layer + 1) for above in selection.users(user)]
            else:
                break
        self._commit()

    def _commit(self) -> bool:
        """Keep the pending edits if they save, and mark the classes whose prices they may have changed."""
        self.repairer.work += len(self.selection.trail)
        changed = self.selection.commit_if_cheaper()
        for eclass in changed:
            if self.selection.refs[eclass] <= 1:  # a class that stays shared stays free to use
                self.dirty.update(self.watchers.pop(eclass, ()))
            self.dirty.add(eclass)
        return bool(changed)
