"""The protocol by which a job's members agree on groups. It does no I/O, so any order of events can be tested.

Every member has the same list of candidates: the newest group's members, and then the other nodes. It sends heartbeats
to the first that answers, its coordinator. A member with nobody before it coordinates: it waits until the last group's
members have left that group or fallen silent, and proposes the next. Several may coordinate at once, as when the
network is split. That is safe, since the run folder takes only one group for each number.
"""

import math
from dataclasses import replace

from train_entry.membership.choice import GroupInputs, choose_group
from train_entry.membership.messages import Beat, FolderView, MemberState, ProposeGroup, ReadFolder, Rules, Send
from train_entry.runs.groups import NO_POSITION, Group, JobKey, Member, leader_and_members

Request = Send | ReadFolder | ProposeGroup


class Agreement:
    """One member's side of the protocol. From heartbeats and the run folder, it decides what to send and to store."""

    def __init__(self, me: Member, job: JobKey, rules: Rules) -> None:
        self.me, self.job, self.rules = me, job, rules
        self.state = MemberState()
        self.view: FolderView | None = None
        self.group: Group | None = None
        """The newest group, if it is this job's."""
        self.last_group_broken = 0
        """The last group that is known to be broken. Its members must abort their collectives."""
        self.last_group_paused = 0
        """The last group that this member, as its leader, wants to stop at the next step, to take in a newcomer."""
        self._saved_position = NO_POSITION
        self._newest_of_node = {me.node: me}
        self._candidates = [me]
        self._beats: dict[Member, tuple[float, Beat]] = {}
        self._watched_since: dict[Member, float] = {}
        self._last_beat: Beat | None = None
        self._next_beat = self._next_read = -math.inf
        self._request: tuple[float, ReadFolder | ProposeGroup] | None = None
        self._number_heard = 0
        self._lease_since, self._lease_expired = 0.0, False
        self._knows_checkpoint = self._is_over = False

    @property
    def is_replaced(self) -> bool:
        """Whether a later member has this node's number."""
        return self._newest_of_node[self.me.node] != self.me

    @property
    def may_exit(self) -> bool:
        """Whether no work would be lost with this member: its state is stored, or a group trains on without it."""
        is_proposing = self._request is not None and isinstance(self._request[1], ProposeGroup)
        if is_proposing or self._is_working(self.me, self.state) or self.state.is_in_a_group:
            return False
        is_handed_on = self.group is not None and self.group.trains and self.me not in self.group.members
        return is_handed_on or self.state.position <= self._saved_position

    def announce_end(self) -> None:
        """Has the others read the run folder, where this member has just recorded the end of the run."""
        self._is_over = True

    def heard_lately(self, now: float) -> list[Beat]:
        """Returns each node's last heartbeat, if it is recent. That includes nodes whose settings differ."""
        recent = [beat for at, beat in self._beats.values() if now - at <= self.rules.silence]
        return list({beat.sender.node: beat for beat in sorted(recent, key=lambda beat: beat.sender)}.values())

    def receive(self, beat: Beat, now: float) -> list[Request]:
        """Records a heartbeat, and returns the answer to send."""
        if beat.job.instance != self.job.instance:
            return []
        self._beats[beat.sender] = now, beat
        if beat.job != self.job:
            return []
        # A follower of a follower would be counted by nobody, so it must learn of the coordinator itself.
        for member in filter(None, (beat.sender, beat.follows)):
            self._learn_of(member)
        self.last_group_broken = max(self.last_group_broken, beat.last_group_broken)
        self._saved_position = max(self._saved_position, beat.saved_position)
        if beat.group > self._number_heard or (beat.is_over and not self._is_over):
            self._number_heard, self._next_read = max(self._number_heard, beat.group), -math.inf
        return [] if beat.is_answer or self._last_beat is None else [Send(beat.sender, self._answer)]

    def on_folder(self, view: FolderView | None, now: float) -> None:
        """Records the result of the last `ReadFolder` or `ProposeGroup`, which is None if that failed."""
        assert self._request
        (asked_at, _), self._request = self._request, None
        if view is None:
            self._next_read = now + self.rules.beat
            return
        if self.view is None or (view.group, view.lease) != (self.view.group, self.view.lease):
            self._lease_since = now
        self._lease_expired = asked_at - self._lease_since >= self.rules.lease
        self.view = view
        self._is_over = self._is_over or view.verdict is not None
        self._knows_checkpoint = view.checkpoint is not None
        self._saved_position = max(self._saved_position, NO_POSITION if view.checkpoint is None else view.checkpoint)
        group = view.group if view.group and view.group.job == self.job and not view.is_stale else None
        if group != self.group:
            self.group = group
            self._watched_since.clear()
            self._order_candidates()
        for member in (*leader_and_members(group), *view.nodes):
            self._learn_of(member)

    def tick(self, now: float) -> list[Request]:
        """Returns the requests that are due. Call it often, and after any other call."""
        is_first_to_know = self.state.last_group_broken > self.last_group_broken
        self.last_group_broken = max(self.last_group_broken, self.state.last_group_broken)
        self._saved_position = max(self._saved_position, self.state.saved_position)
        coordinator, asked = self._find_coordinator(now)
        coordinates = coordinator == self.me
        present = self._present(now) if coordinates else {}
        if self.group and self.me in self.group.members:
            self._watch_group(self.group, coordinator, present, now)
        requests: list[Request] = list(self._heartbeats(coordinator, asked, now))
        if is_first_to_know and self.group:
            # The coordinator may be the one that is lost, and gloo passes a failure round its ring one peer at a time.
            requests += [Send(member, self._answer) for member in self.group.members if member != self.me]
        if self._request is None and (request := self._next_request(coordinates, present, now)):
            self._request = now, request
            requests.append(request)
        return requests

    def _learn_of(self, member: Member) -> None:
        known = self._newest_of_node.get(member.node)
        if known is None or known.serial < member.serial:
            self._newest_of_node[member.node] = member
            self._order_candidates()

    def _order_candidates(self) -> None:
        first = leader_and_members(self.group)
        self._candidates = list(dict.fromkeys((*first, *sorted({*self._newest_of_node.values(), self.me}))))

    def _is_working(self, member: Member, state: MemberState) -> bool:
        """Returns whether the member's workers are in the newest group, or on their way into it."""
        group = self.group
        is_listed = group is not None and member in group.members and state.last_group_left < group.number
        return is_listed and state.phase == "warm"

    def _silence_limit(self) -> float:
        group = self.group
        is_whole = group and group.trains and self.last_group_broken < group.number and self.me in group.members
        return self.rules.silence if is_whole else self.rules.short_silence

    def _silence_of(self, member: Member, now: float) -> float:
        """Returns for how long the member has been silent, counted from when this one first wanted to hear from it."""
        if self._newest_of_node.get(member.node) != member:
            return math.inf
        heard = self._beats[member][0] if member in self._beats else -math.inf
        return now - max(heard, self._watched_since.setdefault(member, now))

    def _find_coordinator(self, now: float) -> tuple[Member, list[Member]]:
        """Returns the first candidate that is not silent, and those to send heartbeats to.

        The silent ones before it are asked too, since they may come back. Each of them adds two later candidates,
        so that the loss of many members takes few rounds.
        """
        limit, coordinator, wanted = self._silence_limit(), None, 1
        asked: list[Member] = []
        for member in self._candidates:
            if member == self.me or len(asked) >= wanted:
                break
            silence = self._silence_of(member, now)
            if silence < math.inf:
                asked.append(member)
            if coordinator is None and silence <= limit:
                coordinator = member
            if limit < silence < math.inf:
                wanted += 2
        return coordinator or self.me, asked

    def _present(self, now: float) -> dict[Member, MemberState]:
        """Returns the state of this member, and of each that follows it and knows the newest group."""
        present, limit = {self.me: self.state}, self._silence_limit()
        number = self.group.number if self.group else 0
        for member in self._newest_of_node.values():
            if member != self.me and member in self._beats:
                at, beat = self._beats[member]
                if now - at <= limit and beat.follows == self.me and beat.job == self.job and beat.group >= number:
                    present[member] = beat.state
        # An outsider whose workers are still in an earlier group does not know yet how far they have come.
        for member in present.keys() - set(self.group.members if self.group else ()):
            if present[member].phase == "warm" and present[member].is_in_a_group:
                present[member] = replace(present[member], phase="loading")
        return present

    def _is_lost(self, member: Member, present: dict[Member, MemberState], now: float) -> bool:
        """Returns whether a member has had its time to follow this coordinator, and does not."""
        if member in present:
            self._watched_since[member] = now if member == self.me else self._beats[member][0]
            return present[member].phase != "warm"
        if self._newest_of_node.get(member.node) != member:
            return True
        return now - self._watched_since.setdefault(member, now) > self._silence_limit()

    def _watch_group(self, group: Group, coordinator: Member, present: dict[Member, MemberState], now: float) -> None:
        if coordinator != group.leader or self.state.phase != "warm":
            self.last_group_broken = max(self.last_group_broken, group.number)
        elif coordinator == self.me:
            if [member for member in group.members if self._is_lost(member, present, now)]:
                self.last_group_broken = max(self.last_group_broken, group.number)
            newcomers = (present[member] for member in present.keys() - set(group.members))
            if group.trains and any(each.phase == "warm" and not each.is_leaving for each in newcomers):
                self.last_group_paused = group.number

    def _heartbeats(self, coordinator: Member, asked: list[Member], now: float) -> list[Send]:
        """Returns the heartbeats that are due. A change is sent at once, to this member's followers too."""
        answered = coordinator in self._beats and now - self._beats[coordinator][0] <= self._silence_limit()
        number = self.view.next_number - 1 if self.view else 0
        follows = coordinator if answered else None
        beat = Beat(
            self.me, self.job, self.state, number, self.last_group_broken, self._saved_position, follows, self._is_over
        )
        sends, has_news = [], beat != self._last_beat
        if has_news:
            self._last_beat, self._answer = beat, replace(beat, is_answer=True)
            sends = [Send(member, self._answer) for member in self._followers(now)]
        if has_news or now >= self._next_beat:
            self._next_beat = now + self.rules.beat
            foreign = self.view and self.view.group if self.group is None else None
            if foreign and foreign.job.instance == self.job.instance:  # so that its leader can say who is left out
                asked = [*asked, foreign.leader]
            sends += [Send(member, beat) for member in asked]
        return sends

    def _followers(self, now: float) -> list[Member]:
        limit = self.rules.short_silence
        return [member for member, (at, beat) in self._beats.items() if now - at <= limit and beat.follows == self.me]

    def _next_request(
        self, coordinates: bool, present: dict[Member, MemberState], now: float
    ) -> ReadFolder | ProposeGroup | None:
        view, group = self.view, self.group
        is_behind = view is None or self._number_heard >= view.next_number
        may_propose = coordinates and not (is_behind or self._is_over)
        if view and may_propose and (proposal := self._propose(view, present, now)):
            # Where no member has the state, the group starts from the checkpoint, which its record must name.
            if self._knows_checkpoint or any(state.position > NO_POSITION for state in present.values()):
                return ProposeGroup(proposal)
            return ReadFolder(with_checkpoint=True, with_nodes=False)
        is_training = self._is_working(self.me, self.state) and group and self.last_group_broken < group.number
        # While a group trains, only its leader reads the folder, to learn whether outsiders have replaced it.
        if now < self._next_read or (is_training and not (coordinates or is_behind) and self._next_read > -math.inf):
            return None
        self._next_read = now + self.rules.poll * (1 if (coordinates and not is_training) or is_behind else 5)
        is_shut_out = coordinates and group is not None and not group.trains and group.leader != self.me
        # A leaving member waits for a checkpoint, which a leader that it cannot reach may have stored.
        return ReadFolder(with_checkpoint=self.state.is_leaving, with_nodes=is_shut_out)

    def _propose(self, view: FolderView, present: dict[Member, MemberState], now: float) -> Group | None:
        last = self.group
        insiders = leader_and_members(last)
        if [m for m in insiders if not self._is_lost(m, present, now) and m not in present]:
            return None
        if any(self._is_working(member, state) for member, state in present.items()):
            return None
        known = GroupInputs(last, present, self._saved_position, self._failure_reason(view, present))
        group = choose_group(known, self.rules, self.job, view.next_number)
        if group is None or view.group is None or view.is_stale or not present.keys().isdisjoint(insiders):
            return group
        # Outsiders cannot tell a dead group from one that they cannot reach. Its leader's status can.
        if last is None and self.state.phase == "kept out":
            return None
        is_leader_dead = last is not None and self._newest_of_node[last.leader.node] != last.leader
        is_better = last is not None and not last.trains and (group.trains or group.position > last.position)
        return group if view.is_released or self._lease_expired or is_leader_dead or is_better else None

    def _failure_reason(self, view: FolderView, present: dict[Member, MemberState]) -> str | None:
        """Returns why the last group broke, or None if it was stopped in order."""
        last = self.group
        if last is None or not last.trains or view.is_released:
            return None
        states = {member: beat.state for member, (_, beat) in self._beats.items()} | present
        for member in last.members:
            state = states.get(member, MemberState())
            if not state.is_leaving and (member not in present or state.phase != "warm"):
                successor = states.get(self._newest_of_node[member.node], state)
                has_reason = successor is not state or state.phase == "gone"
                return (has_reason and successor.reason) or f"node {member.node} was killed, frozen or cut off"
        if self.last_group_broken >= last.number and not any(states[member].is_leaving for member in last.members):
            return "the processes lost contact with each other"
        return None
