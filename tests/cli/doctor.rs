//! `kern-train doctor`

use crate::mock_hub::{Fault, TOKEN};
use crate::world::World;

#[test]
fn the_token_is_checked_and_never_shown() {
    let world = World::new();
    world.hub.fail("whoami", 1, Fault::HangUp);
    for (token, offline, status, expected) in [
        ("", "", 0, "hub token  none"),
        (TOKEN, "1", 0, "in HF_TOKEN, and not checked"),
        (TOKEN, "", 1, "fix: check the connection"),
        (TOKEN, "", 0, "in HF_TOKEN, and the hub accepts it"),
        ("hf_revoked", "", 1, "is not valid\n  fix: remove it"),
    ] {
        let variables = [("HF_TOKEN", token), ("HF_HUB_OFFLINE", offline)];
        let output = world.command("doctor --device cpu").envs(variables).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.code() == Some(status) && text.contains(expected) && !text.contains("hf_"), "{text}");
    }
}

#[test]
fn a_card_that_cannot_be_used_has_a_fix_and_the_other_checks_go_on() {
    let output = World::new().run("doctor --device cuda:99");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.code() == Some(1) && text.contains("device     FAILED"), "{text}");
    assert!(text.contains("fix: ") && text.contains("hub token"), "{text}");
}
