"""Each MPI rank says where it is, and all add up a megabyte of ones."""

import os
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
numbers = array("i", [1]) * 250_000
world.Allreduce(MPI.IN_PLACE, numbers)
pods = world.gather(os.environ["ALLOT_POD"])
if world.rank == 0:
    print(*pods, sum(numbers))
