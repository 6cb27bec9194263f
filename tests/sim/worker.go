package sim

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/kvstore/round"
)

// worker follows the job's program. It mirrors kvstore's barrier.go and elastic.go, and core/meeting.go.
type worker struct {
	*node
	joined, leaving, condemned bool
	from, step                 uint32
	next                       []round.Round // by key
	pushed                     map[keyRound]bool

	streams      map[stream][]frame // that have yet to reach a link
	unanswered   int                // chunks
	fences       []int              // by server
	reservations int                // that are unanswered
	meetings     map[string][]string
	party        []int

	// It goes on to resume once ready holds. awaited says what for.
	awaited string
	ready   func() bool
	resume  func()
}

type stream struct{ key, server int }

type keyRound struct {
	key int
	round.Round
}

func (w *world) startWorker(rank int) {
	k := &worker{next: make([]round.Round, len(w.keys)), pushed: map[keyRound]bool{}, streams: map[stream][]frame{},
		fences: make([]int, w.size.Servers), meetings: map[string][]string{}}
	k.node = w.startNode("worker", rank, k)
	w.workers = append(w.workers, k)
}

func (k *worker) running() bool {
	return k.incarnations != nil && !k.exited && !k.frozen && !k.leaving
}

func (k *worker) welcomed() {
	k.tell(cluster.Message{Kind: cluster.Open, Charter: k.charter()})
	k.postAll(frame{kind: greetFrame})
	switch {
	case k.incarnation == 0:
		k.joined = true
		k.perform(0, nil)
	case k.oneIn(2):
		k.tally["replacement pulls before joining"]++
		k.access(call{pull, k.IntN(len(k.keys))})
		k.awaitAll(k.join)
	default:
		k.join()
	}
}

func (k *worker) await(what string, ready func() bool, resume func()) {
	k.flush()
	k.awaited, k.ready, k.resume = what, ready, resume
	k.poll()
}

func (k *worker) poll() {
	if k.ready == nil || !k.ready() {
		return
	}
	resume, leaving := k.resume, k.leaving
	k.ready = nil
	k.after(k.IntN(4), func() {
		if k.leaving == leaving {
			resume()
		}
	})
}

func (k *worker) awaitAll(resume func()) {
	k.await("its pulls and meetings", func() bool { return k.unanswered == 0 && len(k.meetings) == 0 }, resume)
}

func (k *worker) join() {
	if k.oneIn(4) {
		k.after(k.IntN(60), func() { k.afflict(k.process) })
	}
	answered := func() bool { return k.reservations == 0 }
	k.reservations = len(k.servers)
	k.postAll(frame{kind: reserveFrame})
	k.await("the servers' reservations", answered, func() {
		k.reservations = 1
		k.tell(cluster.Message{Kind: cluster.Reserve})
		k.await("the scheduler's reservation", answered, func() {
			k.postAll(frame{kind: admitFrame, Round: round.Round{Step: k.from}})
			k.tell(cluster.Message{Kind: cluster.Admit, Step: k.from})
			k.step, k.joined = k.from, true
			if int(k.step) < len(k.steps) {
				k.tally["replacement joins and trains"]++
				k.access(call{pull, k.IntN(len(k.keys))})
			}
			k.perform(0, nil)
		})
	})
}

func (k *worker) reserved(step uint32) {
	k.from, k.reservations = max(k.from, step), k.reservations-1
	k.poll()
}

// perform makes this step's calls from index on. It pushes no more to the skipped keys.
func (k *worker) perform(index int, skipped []int) {
	if int(k.step) >= len(k.steps) {
		k.awaitAll(k.leave)
		return
	}
	current := k.steps[k.step]
	if index == len(current.calls) {
		k.sendBarrier()
		return
	}
	c, id := current.calls[index], fmt.Sprintf("call %d of step %d", index, k.step)
	proceed := func() { k.perform(index+1, skipped) }
	switch {
	case c.verb <= pushPull && (slices.Contains(skipped, c.key) || current.sparse && k.oneIn(3)):
		k.tally["push is skipped"]++
		skipped = append(skipped, c.key)
		proceed()
	case c.verb <= pull:
		k.access(c)
		proceed()
	case c.verb == waitAll:
		k.awaitAll(proceed)
	case c.verb == meet:
		k.arrive(fmt.Sprint("all-reduce ", c.key), id, nil)
		proceed()
	case c.verb == barrier:
		k.barrier(id, proceed)
	default:
		k.barrier(id, func() {
			k.arrive("save", id+", second part", k.party)
			k.awaitAll(proceed)
		})
	}
}

func (k *worker) sendBarrier() {
	k.flush()
	if k.step++; int(k.step) < len(k.steps) {
		k.postAll(frame{kind: endStepFrame, Round: round.Round{Step: k.step}})
	}
	if k.oneIn(2) {
		k.fence(func() { k.perform(0, nil) })
	} else {
		k.perform(0, nil)
	}
}

func (k *worker) access(c call) {
	at, spec := round.Later(k.next[c.key], round.Round{Step: k.step}), k.keys[c.key]
	if c.verb != pull {
		k.next[c.key], k.pushed[keyRound{c.key, at}] = at.Next(), true
	}
	for server, chunks := range spec.chunks {
		if c.verb != push {
			k.unanswered += chunks
		}
		kind, to := pushFrame, stream{c.key, server}
		if c.verb == pull {
			kind = pullFrame
		}
		if c.verb == pull || spec.whole {
			chunks = min(chunks, 1)
		}
		for chunk := range chunks {
			k.streams[to] = append(k.streams[to], frame{kind, at, c.key, chunk, c.verb == pushPull && chunk == 0})
		}
	}
}

// flush interleaves the keys' frames, as priorities do.
func (k *worker) flush() {
	for len(k.streams) > 0 {
		next := stream{k.IntN(len(k.keys)), k.IntN(len(k.servers))}
		if frames := k.streams[next]; len(frames) > 0 {
			k.post(k.servers[next.server], frames[0])
			if k.streams[next] = frames[1:]; len(frames) == 1 {
				delete(k.streams, next)
			}
		}
	}
}

func (k *worker) post(to *server, f frame) { k.send(to.process, f, func() { to.receive(k, f) }) }

func (k *worker) postAll(f frame) {
	for _, server := range k.servers {
		k.post(server, f)
	}
}

func (k *worker) answered(read reading) {
	if k.joined {
		k.evidence.readings = append(k.evidence.readings, read)
	}
	k.unanswered--
	k.poll()
}

// fence is a round trip to every server that has not been cut off.
func (k *worker) fence(resume func()) {
	k.flush()
	k.postAll(frame{kind: fenceFrame})
	for server := range k.fences {
		k.fences[server]++
	}
	k.await("a fence", func() bool {
		return !slices.ContainsFunc(k.servers, func(s *server) bool { return k.fences[s.rank] > 0 && !k.finished[k.size.Workers+s.rank] })
	}, resume)
}

func (k *worker) fencePassed(by *server) {
	k.fences[by.rank]--
	k.poll()
}

func (k *worker) barrier(id string, resume func()) {
	k.awaitAll(func() {
		k.fence(func() {
			k.arrive("", id, nil)
			k.awaitAll(resume)
		})
	})
}

func (k *worker) arrive(name, id string, among []int) {
	k.meetings[name] = append(k.meetings[name], id)
	k.recordArrival(id)
	k.tell(cluster.Message{Kind: cluster.Arrive, Text: name, Step: k.step, Nodes: among, Share: fmt.Appendf(nil, "%d %s", k.pid, id)})
	k.after(0, k.departed)
}

func (k *worker) handle(message cluster.Message) {
	switch waiting := k.meetings[message.Text]; {
	case k.leaving || message.Kind == cluster.Dissolved:
	case message.Kind == cluster.Reserved:
		k.reserved(message.Step)
	default:
		k.require(message.Kind == cluster.Passed && len(waiting) > 0, "%v did not expect %v", k, control(message))
		k.checkMeeting(waiting[0], message)
		if k.meetings[message.Text] = waiting[1:]; len(waiting) == 1 {
			delete(k.meetings, message.Text)
		}
		k.party = message.Nodes
		k.poll()
	}
}

func (k *worker) departed() {
	for peer := range k.size.Workers + k.size.Servers {
		member := peer < k.size.Workers && !k.elastic
		if !k.condemned && k.lost[peer] && (member && !k.left[peer] || peer >= k.size.Workers) {
			k.condemned = true
			k.after(lossGrace, func() { k.fail("store", peer) })
		}
		if member && len(k.meetings) > 0 && k.vacated(peer) {
			k.fail("meeting", peer)
		}
	}
	k.poll()
}

func (k *worker) fail(what string, culprit int) {
	if !k.leaving {
		k.log("the %s of %v fails for want of %s", what, k, k.size.Name(culprit))
		k.tally[what+" fails and names a departed node"]++
		k.checkBlame(culprit)
		k.leave()
	}
}

func (k *worker) leave() {
	k.leaving = true
	k.fence(func() {
		k.tell(cluster.Message{Kind: cluster.Leave})
		k.after(k.IntN(20), func() {
			if k.oneIn(8) {
				k.exit() // without its exit hooks
			} else {
				k.awaited = "its release"
				k.tell(cluster.Message{Kind: cluster.Finish})
			}
		})
	})
}
