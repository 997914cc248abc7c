//! Exactly-once steps on a socket, by a process that can die at any instruction.
//!
//! A step stores the new state together with the one socket call that it owes, and then makes the call. The kernel
//! signs a receipt as the call takes effect, so a successor that loads the state knows whether the call is still
//! owed. Steps alternate between two receipts, so that clearing the next step's receipt does not erase the proof of
//! the last step.

/// A socket, the stored state that goes with it, and two receipts.
pub trait Socket {
    type Error;

    fn clear_receipt(&mut self, receipt: usize);

    fn is_signed(&self, receipt: usize) -> bool;

    /// Atomically replaces the stored state with the present one, under this step number.
    fn store(&mut self, step: u64) -> Result<(), Self::Error>;

    /// Makes the call that the present state owes, if any, and signs the receipt in the same instant.
    fn make_call(&mut self, receipt: usize) -> Result<(), Self::Error>;
}

/// Takes one step: stores the present state, and makes the call that it owes. `previous` is the number of the step
/// that was stored last.
pub fn advance<L: Socket>(socket: &mut L, previous: u64) -> Result<(), L::Error> {
    let step = previous + 1;
    socket.clear_receipt(receipt(step));
    socket.store(step)?;
    socket.make_call(receipt(step))
}

/// Finishes a step that has just been loaded: makes its call, unless the receipt shows that the call was made.
pub fn resume<L: Socket>(socket: &mut L, step: u64) -> Result<(), L::Error> {
    if socket.is_signed(receipt(step)) { Ok(()) } else { socket.make_call(receipt(step)) }
}

pub fn receipt(step: u64) -> usize {
    (step % 2) as usize
}
