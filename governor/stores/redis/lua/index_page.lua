-- A range of the ids of all runs or of a task's, newest first. Returns nil if more expired runs remain to be pruned.

return prune(200) and redis.call('ZREVRANGE', TASK_STARTED or STARTED, ARGV[1], ARGV[2])
