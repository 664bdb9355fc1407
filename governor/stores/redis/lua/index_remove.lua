-- Remove a task's run, whose id is ARGV[1].

remove_run(ARGV[1])
remove_from_task(ARGV[1])
