//! The program among a shell's pipes, logs, help and completions.

use clap::CommandFactory;
use kern_train::cli::Cli;

use crate::world::{TRAIN, World, fixture};

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    let world = World::with_model("mistral");
    world.copy(fixture("trec"), "trec");
    for line in [
        &format!("{TRAIN} --holdout 0.25"),
        "eval bm25 --data en.jsonl",
        "eval bm25 --data en.jsonl --json",
        "search bm25 texts.txt tea",
        "score trec/qrels.txt trec/run.txt",
        "data en.jsonl",
        "doctor --device cpu",
        "completions bash",
        "data en.jsonl --json",
    ] {
        let (_, unread) = std::io::pipe().unwrap();
        let output = world.command(line).stdout(unread).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(141) && !stderr.contains("error"), "{line}: {stderr}");
    }
}

#[test]
fn a_run_outlives_the_reader_of_its_log() {
    let (world, (_, unread)) = (World::with_model("mistral"), std::io::pipe().unwrap());
    let status = world.command(&format!("{TRAIN} --steps 1 --out run")).stderr(unread).status().unwrap();
    assert!(status.success() && world.path("run/stage-2.safetensors").exists(), "{status}");
}

#[test]
#[cfg(target_os = "linux")]
fn results_that_do_not_fit_on_the_disk_are_an_error() {
    let world = World::with_model("mistral");
    let output = world.command("data en.jsonl").stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap();
    assert!(output.status.code() == Some(1) && String::from_utf8(output.stderr).unwrap().contains("fix: make room"));
}

#[test]
fn logs_and_no_color_have_no_control_codes() {
    let world = World::with_model("mistral");
    let (results, log) = world.succeeds(&format!("{TRAIN} --steps 2 --holdout 0.25"));
    assert!(!(results + &log).contains(['\x1b', '\r']));
    for (no_color, is_coloured) in [("", true), ("1", false)] {
        let help = world.command("--help").envs([("CLICOLOR_FORCE", "1"), ("NO_COLOR", no_color)]).output().unwrap();
        assert_eq!(help.stdout.contains(&0x1b), is_coloured);
    }
}

#[test]
fn every_command_has_completions_and_examples_with_real_flags() {
    let (script, top) = (World::new().succeeds("completions fish").0, Cli::command());
    for command in top.get_subcommands().chain([&top]) {
        let (name, help) = (command.get_name(), command.get_after_help().map(ToString::to_string).unwrap_or_default());
        assert!(script.contains(name) && help.contains("Example"), "{name}");
        for example in help.lines().filter(|line| line.starts_with("  kern-train ")) {
            let words = example.split('#').next().unwrap().split_whitespace();
            assert!(Cli::command().try_get_matches_from(words).is_ok(), "{example}");
        }
    }
}
