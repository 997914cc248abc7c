//! Model-checks the real control-message exchange, with a death between any two of its steps.
#![cfg(test)]

use bulkhead_recovery::exchange::{Socket, advance, resume};
use stateright::{Checker, Model, Property};

const STEPS: u64 = 5;
const DEATHS: u8 = 4;

/// Step `n` owes the call `n`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct World {
    stored_step: u64,
    receipts: [bool; 2],
    calls_made: Vec<u64>,
    deaths: u8,
    resumed: bool,
}

struct Mortal {
    world: World,
    actions_left: usize,
}

impl Mortal {
    fn act(&mut self, action: impl FnOnce(&mut World)) -> Result<(), ()> {
        self.actions_left = self.actions_left.checked_sub(1).ok_or(())?;
        action(&mut self.world);
        Ok(())
    }
}

impl Socket for Mortal {
    type Error = ();

    fn clear_receipt(&mut self, receipt: usize) {
        let _ = self.act(|world| world.receipts[receipt] = false);
    }

    fn is_signed(&self, receipt: usize) -> bool {
        self.world.receipts[receipt]
    }

    fn store(&mut self, step: u64) -> Result<(), ()> {
        self.act(|world| world.stored_step = step)
    }

    fn make_call(&mut self, receipt: usize) -> Result<(), ()> {
        self.act(|world| {
            world.calls_made.extend((world.stored_step > 0).then_some(world.stored_step));
            world.receipts[receipt] = true;
        })
    }
}

struct Exchange;

impl Model for Exchange {
    type State = World;
    /// How many actions the tender has left.
    type Action = Option<usize>;

    fn init_states(&self) -> Vec<World> {
        vec![World::default()]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Option<usize>>) {
        if !world.resumed || world.stored_step < STEPS {
            actions.push(None);
            actions.extend((0..=3).filter(|_| world.deaths < DEATHS).map(Some));
        }
    }

    fn next_state(&self, world: &World, death: Option<usize>) -> Option<World> {
        let mut socket = Mortal { world: world.clone(), actions_left: death.unwrap_or(usize::MAX) };
        let _ = if world.resumed {
            advance(&mut socket, world.stored_step)
        } else {
            resume(&mut socket, world.stored_step)
        };
        Some(World {
            deaths: world.deaths + u8::from(death.is_some()),
            resumed: death.is_none(),
            ..socket.world
        })
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("each call is made once, in order", |_, world: &World| {
                !world.resumed || world.calls_made.iter().copied().eq(1..=world.stored_step)
            }),
            Property::sometimes("the exchange ends", |_, world: &World| {
                world.deaths == DEATHS && world.calls_made.len() as u64 == STEPS
            }),
        ]
    }
}

#[test]
fn no_message_is_lost_and_no_answer_repeated() {
    Exchange.checker().spawn_bfs().join().assert_properties();
}
