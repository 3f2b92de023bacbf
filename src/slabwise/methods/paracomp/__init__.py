"""CP from random replicas of the data: PARACOMP, and the recovery of sparse factors."""
