//! Exactly-once steps on a socket, by a process that can die at any instruction.
//!
//! A step stores the new state together with the one socket call that it owes, and then makes the call. The
//! kernel signs a receipt as the call takes effect, so a successor that loads the state knows whether the
//! call is still owed. Steps alternate between two receipts, so that clearing the next one does not erase
//! the last one.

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

/// Makes the present state, which follows the stored one of step `previous`, take effect.
pub fn advance<L: Socket>(socket: &mut L, previous: u64) -> Result<(), L::Error> {
    let step = previous + 1;
    socket.clear_receipt(receipt(step));
    socket.store(step)?;
    socket.make_call(receipt(step))
}

/// Finishes the stored step, which has just been loaded.
pub fn resume<L: Socket>(socket: &mut L, step: u64) -> Result<(), L::Error> {
    if socket.is_signed(receipt(step)) { Ok(()) } else { socket.make_call(receipt(step)) }
}

pub fn receipt(step: u64) -> usize {
    (step % 2) as usize
}
