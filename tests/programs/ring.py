"""Sums a megabyte of ones over all MPI ranks, and prints the pod of each rank and the sum."""

import os
from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
numbers = array("i", [1]) * 250_000
world.Allreduce(MPI.IN_PLACE, numbers)
pods = world.gather(os.environ["ALLOT_POD"])
if world.rank == 0:
    print(*pods, sum(numbers))
