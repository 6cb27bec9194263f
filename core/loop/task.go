package loop

import "slices"

// Task is work that the driver polls beside the links, since it waits on shared memory and not on frames.
// Whoever changes that memory must send a frame to a task that is armed.
type Task interface {
	// Step does a bounded amount, and reports whether anything happened.
	Step() bool
	// Idle reports whether it needs no more polling.
	Idle() bool
	// Arm returns false if there is work already, in which case the driver does not sleep.
	Arm() bool
	Disarm()
}

// Poll has the driver step a task until it is idle.
func (l *Loop) Poll(task Task) {
	if !slices.Contains(l.tasks, task) {
		l.tasks = append(l.tasks, task)
	}
}

func (l *Loop) stepTasks() (progressed bool) {
	// A step may add a task.
	for i := 0; i < len(l.tasks); {
		task := l.tasks[i]
		if task.Idle() {
			task.Disarm()
			l.tasks = slices.Delete(l.tasks, i, i+1)
			continue
		}
		progressed = task.Step() || progressed
		i++
	}
	return progressed
}
