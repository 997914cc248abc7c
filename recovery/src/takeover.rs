//! The rule that makes a takeover safe: no ring is touched while a host call of an earlier tender
//! may still land.
//!
//! A tender's exit does not prove that its calls are over, since the kernel finishes io_uring requests after the
//! exit.

/// A mark that a tender puts up before its first host call, and that stays up until the tender is
/// gone and its last call has finished.
pub trait Fence {
    type Error;

    fn is_held_by_another(&self) -> Result<bool, Self::Error>;

    fn hold(&mut self) -> Result<(), Self::Error>;
}

/// The fence of a service whose calls all end before they return. The election is enough for it.
pub struct NoLateCalls;

impl Fence for NoLateCalls {
    type Error = std::io::Error;

    fn is_held_by_another(&self) -> Result<bool, Self::Error> {
        Ok(false)
    }

    fn hold(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }
}

/// Proof that earlier tenders are fenced. A ledger cannot be resumed without it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fenced(());

/// Takes the fence and returns the proof, unless an earlier tender still holds the fence. Only the elected tender
/// may call this, and only until it gets the proof.
pub fn try_pass<F: Fence>(fence: &mut F) -> Result<Option<Fenced>, F::Error> {
    if fence.is_held_by_another()? {
        return Ok(None);
    }
    fence.hold()?;
    Ok(Some(Fenced(())))
}
