"""The followers of a watched run, in the order of their calls."""

from gradwatch._torch.followers import Follower
from gradwatch._torch.trace.follower import TraceFollower

FOLLOWERS: list[type[Follower]] = [TraceFollower]
