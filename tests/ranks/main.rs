//! Jobs on several ranks: as threads on the CPU, and as processes on a card.

#[allow(dead_code, reason = "shared with the other tests")]
#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "shared with the other tests")]
#[path = "../cli/mock_hub.rs"]
mod mock_hub;
mod on_threads;
mod processes;
#[path = "../common/threads.rs"]
mod threads;
#[allow(dead_code, reason = "shared with the other tests")]
#[path = "../cli/world.rs"]
mod world;

use common::trial;
use kern_train::backend::{Nccl, has_card};
use processes::*;

fn main() {
    kern_train::progress::be_quiet();
    let mut trials = Vec::new();
    macro_rules! add {
        ($group:expr, $is_possible:expr, $arguments:tt: $($test:path),+) => {$(
            trials.push(trial(format!("{}{}", $group, stringify!($test)), $is_possible, move || $test $arguments));
        )+};
    }
    // The first takes longest, nearly all of it in waiting.
    let has_nccl = has_card() && Nccl::load().is_ok();
    for (group, library, is_possible) in
        [("stand_in::", Library::StandIn, has_card()), ("nccl::", Library::Real, has_nccl)]
    {
        add!(group, is_possible, (library):
            a_killed_rank_stops_the_others_and_the_run_resumes_on_fewer,
            two_ranks_give_the_loss_and_gradient_of_one,
            encode_eval_and_mine_write_what_one_rank_does);
    }
    add!("stand_in::", has_card(), ():
        gpus_starts_the_ranks_and_speaks_once,
        a_broken_network_or_a_shared_card_stops_every_rank,
        launches_that_have_the_same_variables_keep_apart,
        the_cards_of_an_experiment_share_its_runs);
    add!("", true, ():
        what_cannot_start_names_its_fix,
        on_threads::a_steered_run_is_that_of_one_rank,
        on_threads::what_exceeds_one_message_arrives_whole,
        on_threads::rankings_are_those_of_one_rank,
        on_threads::ranks_with_unlike_inputs_are_refused);
    common::run(trials)
}
