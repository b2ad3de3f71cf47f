"""The followers of a watched run, in the order of their calls."""

from gradwatch._torch.followers import Follower
from gradwatch._torch.recipe.data import Data
from gradwatch._torch.recipe.loss import Losses
from gradwatch._torch.recipe.modes import Modes
from gradwatch._torch.recipe.resume import Resume
from gradwatch._torch.recipe.schedule import Schedules
from gradwatch._torch.trace.follower import TraceFollower

FOLLOWERS: list[type[Follower]] = [TraceFollower, Resume, Schedules, Data, Modes, Losses]
