//! Lets a block wait for the others of its launch, and finds out when they all wait.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// The blocks that have started and not ended.
#[derive(Default)]
pub(crate) struct Running {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    blocks: usize,
    /// Those that have looked at global memory in this round, and cannot go on.
    stuck: usize,
    /// A round ends whenever a block may have changed what the others wait for.
    round: u64,
}

impl Running {
    /// Counts a block while it runs.
    pub fn count<T>(&self, run: impl FnOnce() -> T) -> T {
        self.lock().blocks += 1;
        let result = run();
        self.lock().blocks -= 1;
        self.end_round();
        result
    }

    /// Has the blocks that wait look again.
    pub fn end_round(&self) {
        let mut state = self.lock();
        (state.stuck, state.round) = (0, state.round + 1);
        self.changed.notify_all();
    }

    /// Waits until the calling block `can_go_on`. Returns false if no block can.
    pub fn wait(&self, mut can_go_on: impl FnMut() -> bool) -> bool {
        let mut state = self.lock();
        while !can_go_on() {
            state.stuck += 1;
            if state.stuck == state.blocks {
                return false;
            }
            let round = state.round;
            state =
                self.changed.wait_while(state, |state| state.round == round).unwrap_or_else(PoisonError::into_inner);
        }
        true
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
