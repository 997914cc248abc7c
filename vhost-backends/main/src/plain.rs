//! Plain-text output: a writer that strips terminal escape sequences. Text from a guest could otherwise rewrite the
//! screen, set the clipboard, or have the terminal type into the operator's shell.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use rustix::fs::{FileType, fstat};

const ESCAPE: char = '\x1b';

/// A writer that drops control characters, except tabs and line ends. It drops each control sequence whole, so that
/// coloured text stays readable.
pub struct Plain<W> {
    out: W,
    /// None where the bytes pass unchanged.
    filter: Option<EscapeFilter>,
}

#[derive(Default)]
struct EscapeFilter {
    state: ParserState,
    /// The start of a character that the next write completes.
    partial: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
enum ParserState {
    #[default]
    Text,
    AfterEscape,
    InSequence,
}

impl<W: Write + AsFd> Plain<W> {
    /// Filters only if `out` is a terminal. For output that a program may be reading.
    pub fn on_terminal(out: W) -> Self {
        Self { filter: out.as_fd().is_terminal().then(EscapeFilter::default), out }
    }

    /// Filters unless `out` is a regular file. For output that is often piped to `grep` or `tail`,
    /// which pass it on to a terminal.
    pub fn unless_to_file(out: W) -> Self {
        let is_file = fstat(&out).is_ok_and(|file| FileType::from_raw_mode(file.st_mode).is_file());
        Self { filter: (!is_file).then(EscapeFilter::default), out }
    }
}

pub fn stdout() -> Plain<io::Stdout> {
    Plain::on_terminal(io::stdout())
}

pub fn stderr() -> Plain<io::Stderr> {
    Plain::on_terminal(io::stderr())
}

impl EscapeFilter {
    fn pass(&mut self, bytes: &[u8]) -> String {
        let bytes = [&std::mem::take(&mut self.partial), bytes].concat();
        let mut text = String::new();
        let mut chunks = bytes.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.extend(chunk.valid().chars().filter(|&character| self.shows(character)));
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.partial = chunk.invalid().into();
                }
                Err(_) => text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        text
    }

    fn shows(&mut self, character: char) -> bool {
        let (next, is_shown) = match (self.state, character) {
            (_, ESCAPE) => (ParserState::AfterEscape, false),
            (ParserState::AfterEscape, '[') | (ParserState::InSequence, ' '..='?') => {
                (ParserState::InSequence, false)
            }
            (ParserState::AfterEscape | ParserState::InSequence, ' '..='~') => {
                (ParserState::Text, false)
            }
            (_, '\t' | '\n' | '\r') => (ParserState::Text, true),
            _ => (ParserState::Text, !character.is_control()),
        };
        self.state = next;
        is_shown
    }
}

impl<W: Write> Write for Plain<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(filter) = &mut self.filter else { return self.out.write(bytes) };
        self.out.write_all(filter.pass(bytes).as_bytes()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::EscapeFilter;

    #[test]
    fn only_text_passes_wherever_the_writes_are_cut() {
        let bytes =
            b"\x1b[1;32mOK\x1b[0m caf\xc3\xa9\t\x1b]0;t\x07\xc2\x9b2J\x9b\x1bc\x08\x7f\x1b[\r\n";
        for cut in 0..bytes.len() {
            let mut filter = EscapeFilter::default();
            let text = filter.pass(&bytes[..cut]) + &filter.pass(&bytes[cut..]);
            assert_eq!(text, "OK café\t0;t2J\u{fffd}\r\n", "{cut}");
        }
    }
}
