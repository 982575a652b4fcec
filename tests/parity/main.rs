//! Whole models against transformers, PEFT and sentence-transformers, on the CPU and on the card.
//! `tests/make_fixtures.py` makes the references, and measures PyTorch's own bf16 error on each.

#[path = "../common/mod.rs"]
mod common;
mod fixture;
#[path = "../common/threads.rs"]
mod threads;

use std::sync::Arc;

use common::error;
use fixture::Fixture;
use kern_train::backend::{Choice, Cpu, Machine};
use kern_train::data::Triplet;
use kern_train::model::{Adapter, Encoder, Network, PEFT_PREFIX, Precision, Role};
use kern_train::progress::Progress;
use kern_train::recipe::Stage;
use kern_train::train::{Trainer, cosine, rate};

const DECODERS: [&str; 5] = ["cohere2", "llama", "mistral", "qwen2", "qwen3"];

/// The losses of all batches, and the sum of their gradients.
fn over_batches(fixture: &Fixture, trainer: &Trainer) -> (Vec<f32>, Adapter) {
    let each = fixture.batches().into_iter().map(|batch| trainer.gradient(&batch).unwrap());
    let add = |(losses, mut sum): (Vec<f32>, Adapter), (more, gradient): (Vec<f32>, Adapter)| {
        let sums = sum.pairs.values_mut().flat_map(|pair| pair.a.iter_mut().chain(&mut pair.b));
        sums.zip(gradient.values()).for_each(|(sum, value)| *sum += value);
        ([losses, more].concat(), sum)
    };
    each.reduce(add).unwrap()
}

fn p15_vectors(fixture: Fixture) {
    fixture.check("vectors", &fixture.vectors(&fixture.model));
}

fn p22_vectors_with_an_adapter_merged(mut fixture: Fixture) {
    fixture.model.adapter = fixture.adapter("adapter");
    fixture.check("adapted_vectors", &fixture.vectors(&fixture.model));
}

fn losses_and_every_gradient(fixture: Fixture) {
    let (losses, gradient) = over_batches(&fixture, &fixture.trainer(&fixture.adapter("adapter"), usize::MAX));
    fixture.check("losses", &losses);
    let prefix = format!("gradient.{PEFT_PREFIX}");
    let checked =
        gradient.tensors(&fixture.model.config, &prefix).map(|(name, _, values)| fixture.check(&name, values));
    assert_eq!(checked.count(), fixture.reference.by_name.keys().filter(|name| name.starts_with(&prefix)).count());
}

/// The least cosines with PyTorch's f32 gradient are those that a real model must reach.
fn eight_bits_keep_the_gradient_in_any_memory(mut fixture: Fixture) {
    let (start, prefix) = (fixture.adapter("adapter"), format!("gradient.{PEFT_PREFIX}"));
    let config = &fixture.model.config;
    let expected = Adapter::read(&fixture.reference, config, &prefix, start.rank, start.alpha).unwrap().values();
    for (precision, least) in [(Precision::Int8Backward, 0.998), (Precision::Int8, 0.98)] {
        fixture.precision = precision;
        let actual = over_batches(&fixture, &fixture.trainer(&start, usize::MAX)).1.values();
        let cosine = cosine(&actual, &expected);
        assert!(cosine >= least, "{precision}: {cosine}");
    }
    fixture.model.reading.max_tokens = 12;
    fixture.model.adapter = start.clone();
    let (batch, needs) =
        (fixture.batches().remove(0), Trainer::needs(&fixture.model, start.rank, &fixture.stage(&start)));
    let [cached, uncached] = [needs.fixed + needs.least, usize::MAX]
        .map(|budget| fixture.trainer(&start, budget).gradient(&batch).unwrap().1.values());
    assert!(error(&cached, &uncached) < 1e-5);
}

fn matryoshka_losses_and_every_gradient(fixture: Fixture) {
    losses_and_every_gradient(fixture.with_matryoshka());
}

fn two_stages(mut fixture: Fixture) {
    let mut losses = Vec::new();
    for name in ["stage1", "stage2"] {
        let start = fixture.adapter(name);
        let warmup = fixture.settings["stages"][name]["warmup_steps"].as_f64().unwrap() / 4.0;
        let schedule = Stage { lr: fixture.settings["learning_rate"].as_f64().unwrap(), warmup, ..Stage::default() };
        let trainer = fixture.trainer(&start, usize::MAX);
        for (batch, step) in fixture.batches().iter().zip(1..) {
            losses.extend(trainer.step(batch, step, rate(&schedule, step, 4)).unwrap().losses);
        }
        let ([trained, means, _], config) = (trainer.state().unwrap(), &fixture.model.config);
        let expected = |name: &str| {
            Adapter::read(&fixture.reference, config, &format!("{name}.{PEFT_PREFIX}"), start.rank, start.alpha)
                .unwrap()
        };
        let of_means = format!("{name}_means");
        fixture.check_error(&of_means, error(&means.values(), &expected(&of_means).values()));
        let change =
            |end: &Adapter| end.values().iter().zip(start.values()).map(|(end, start)| end - start).collect::<Vec<_>>();
        fixture.check_error(name, error(&change(&trained), &change(&expected(name))));
        fixture.model.adapter = fixture.model.adapter.join(&trained, config);
    }
    fixture.check("run_losses", &losses);
    fixture.check("run_vectors", &fixture.vectors(&fixture.model));
}

/// Every limit from the least, where one long text fills the memory, to one that holds the whole batch.
fn p12_cached_and_uncached_gradients_agree(mut fixture: Fixture) {
    fixture.model.reading.max_tokens = 24;
    fixture.model.reading.query_prompt = "Q: ".into();
    let (adapter, batch) = (fixture.adapter("adapter"), fixture.batches().remove(1));
    let run = |budget| {
        let (losses, gradient) = fixture.trainer(&adapter, budget).gradient(&batch).unwrap();
        (losses, gradient.values())
    };
    let (uncached, needs) = (run(usize::MAX), Trainer::needs(&fixture.model, 0, &fixture.stage(&adapter)));
    assert!(uncached == run(usize::MAX), "the same job gives the same bytes");
    let mut splits = 0;
    for sixteenths in [0, 1, 2, 3, 5, 8, 12] {
        let cached = run(needs.fixed + needs.least + (needs.most - needs.least) * sixteenths / 16);
        // A text's activations are the same in any company, so only the order of the f32 sums over tokens differs.
        assert!(cached.0 == uncached.0 && error(&cached.1, &uncached.1) < 1e-5, "at {sixteenths}/16");
        splits += usize::from(cached.1 != uncached.1);
    }
    assert!(splits >= 4, "only {splits} limits split the batch");
}

/// One rank's result is checked against PyTorch above. Here the even ranks have the least memory, and so replay.
fn p13_any_number_of_ranks_gives_the_loss_and_gradient_of_one(mut fixture: Fixture) {
    fixture.model.reading.max_tokens = 24;
    let (adapter, full) = (fixture.adapter("adapter"), fixture.batches().remove(1));
    let (stage, lone) = (fixture.stage(&adapter), fixture.batch(&fixture.rows[..1]));
    let (needs, mut shares) = (Trainer::needs(&fixture.model, 0, &stage), Vec::new());
    for (batch, size) in [(&full, 2), (&full, 3), (&full, 4), (&lone, 4)] {
        let (losses, gradient) = fixture.trainer(&adapter, usize::MAX).gradient(batch).unwrap();
        let rank = |rank: usize, machine: Machine| {
            let machine = Machine { memory: rank.is_multiple_of(2).then_some(needs.fixed + needs.least), ..machine };
            let trainer = Trainer::new(&machine, &fixture.model, &stage, &adapter).unwrap();
            // The second time, the memory is no longer blank.
            let [_, found] = [(); 2].map(|()| trainer.gradient(batch).unwrap());
            (1..=2).for_each(|step| drop(trainer.step(batch, step, 1e-2).unwrap()));
            (machine.team.share(&batch.texts, Vec::len).len(), found, trainer.state().unwrap())
        };
        let ranks = threads::on_ranks(size, || Choice::Cpu.open().unwrap(), rank);
        for (_, found, state) in &ranks {
            assert!(found.0 == losses && error(&found.1.values(), &gradient.values()) < 1e-5, "on {size} ranks");
            assert!(*state == ranks[0].2, "the ranks' adapters stay equal to the bit");
        }
        shares.push(Vec::from_iter(ranks.iter().map(|rank| rank.0)));
    }
    assert!(shares[2][0] != shares[2][3] && shares[3].contains(&0), "{shares:?}");
}

/// An adapter on one projection alone lets the backward pass stop early, and keeps fewer activations.
fn each_projection_alone_gets_the_same_gradient(mut fixture: Fixture) {
    fixture.model.reading.max_tokens = 12;
    let (mut all, batch) = (fixture.adapter("adapter"), fixture.batches().remove(0));
    all.pairs.values_mut().for_each(|pair| pair.b.fill(0.0));
    let run = |adapter: &Adapter| fixture.trainer(adapter, usize::MAX).gradient(&batch).unwrap().1;
    let together = run(&all);
    for target in all.targets() {
        let only = |adapter: &Adapter| {
            let pairs = adapter.pairs.clone().into_iter().filter(|(key, _)| key.1 == target).collect();
            Adapter { pairs, ..*adapter }
        };
        assert!(error(&run(&only(&all)).values(), &only(&together).values()) < 1e-5, "{target:?}");
    }
}

fn p02_a_text_embeds_the_same_in_any_company(fixture: Fixture) {
    let texts: Vec<&str> = fixture.rows[..5].iter().map(|row| &*row.positive.text).collect();
    let least = Encoder::needs(&fixture.device, &fixture.model, 0);
    let encode = |texts: &[&str], memory| {
        let mut encoder = Encoder::load(&Machine::alone(fixture.device.clone(), memory), &fixture.model).unwrap();
        encoder.encode(texts, Role::Document, &mut Progress::new("", 0)).unwrap()
    };
    let together = encode(&texts, None);
    let reversed = encode(&texts.iter().rev().copied().collect::<Vec<_>>(), Some(least.fixed + least.least));
    let width = fixture.model.config.hidden;
    assert!(together.chunks(width).eq(reversed.chunks(width).rev()));
    assert_eq!(together[2 * width..3 * width], encode(&texts[2..3], None));
}

/// The expected losses are worked out here from the vectors, with each query's candidates listed by hand.
fn p09_p10_copies_of_a_positive_are_not_negatives(mut fixture: Fixture) {
    fixture.model.reading.max_tokens = 16;
    let passage = |n: usize| fixture.rows[n].positive.clone();
    let row = |query: usize, positive: usize, negatives: &[usize], also: &[usize]| Triplet {
        query: fixture.rows[query].query.clone(),
        positive: passage(positive),
        negatives: negatives.iter().map(|&n| passage(n)).collect(),
        answers: also.iter().chain([&positive]).map(|&n| passage(n).meaning).collect(),
    };
    let rows = [row(0, 0, &[], &[]), row(1, 0, &[1], &[]), row(2, 2, &[0, 1, 3], &[4]), row(3, 4, &[3], &[])];
    let candidates: [&[usize]; 4] =
        [&[0, 2, 4, 1, 1, 3, 3], &[0, 2, 4, 1, 1, 3, 3], &[2, 0, 0, 0, 1, 1, 3, 3], &[4, 0, 0, 0, 2, 1, 1, 3, 3]];

    let (vectors, width) = (fixture.vectors(&fixture.model), fixture.model.config.hidden);
    let vector = |index: usize| vectors[index * width..][..width].iter();
    let of_query = |(query, documents): (usize, &[usize])| {
        let term = |&document: &usize| {
            (vector(query).zip(vector(24 + document)).map(|(a, b)| a * b).sum::<f32>() / 0.05).exp()
        };
        (documents.iter().map(term).sum::<f32>() / term(&documents[0])).ln()
    };
    let mut inert = fixture.adapter("adapter");
    inert.pairs.values_mut().for_each(|pair| pair.b.fill(0.0));
    let batch = fixture.batch(&rows);
    assert_eq!(batch.texts.len(), 4 + 5, "a repeated passage is encoded once");
    let (losses, _) = fixture.trainer(&inert, usize::MAX).gradient(&batch).unwrap();
    assert!(error(&losses, &candidates.into_iter().enumerate().map(of_query).collect::<Vec<_>>()) < 1e-5);
}

fn p18_the_worst_batch_runs_in_the_least_memory(mut fixture: Fixture) {
    fixture.model.reading.max_tokens = 9;
    fixture.model.adapter = fixture.adapter("stage2");
    let adapter = fixture.adapter("adapter");
    let needs = Trainer::needs(&fixture.model, fixture.model.adapter.rank, &fixture.stage(&adapter));
    assert!(needs.fixed > Network::needs(&fixture.model, 0, Default::default()).fixed);
    let mut batch = fixture.batches().remove(0);
    batch.texts.iter_mut().for_each(|text| text.resize(9, 5));
    assert!(fixture.trainer(&adapter, needs.fixed + needs.least).step(&batch, 1, 1e-3).unwrap().gradient_norm > 0.0);
    let machine = Machine::alone(fixture.device.clone(), Some(needs.fixed + needs.least - 1));
    let short = Trainer::new(&machine, &fixture.model, &fixture.stage(&adapter), &adapter);
    assert!(short.err().unwrap().to_string().contains("GiB of memory"));
}

fn main() {
    macro_rules! tests {
        ($($test:ident: $families:expr,)*) => { [$((stringify!($test), $test as fn(Fixture), &$families[..])),*] };
    }
    let all = [&DECODERS[..], &["bert", "xlm-roberta"]].concat();
    let tests = tests! {
        p15_vectors: all,
        p22_vectors_with_an_adapter_merged: all,
        losses_and_every_gradient: all,
        eight_bits_keep_the_gradient_in_any_memory: ["cohere2", "qwen3", "bert"],
        matryoshka_losses_and_every_gradient: ["llama", "xlm-roberta"],
        two_stages: DECODERS[..2],
        p12_cached_and_uncached_gradients_agree: ["cohere2", "llama", "xlm-roberta"],
        each_projection_alone_gets_the_same_gradient: ["cohere2", "llama", "bert"],
        p02_a_text_embeds_the_same_in_any_company: ["cohere2", "xlm-roberta"],
        p09_p10_copies_of_a_positive_are_not_negatives: ["llama"],
        p18_the_worst_batch_runs_in_the_least_memory: ["llama"],
    };
    let mut trials = Vec::new();
    for (name, test, families) in tests {
        for &family in families {
            let body = move |device| test(Fixture::open(family, device));
            trials.push(common::on_cpu(format!("cpu::{family}::{name}"), body));
            trials.push(common::on_card(format!("cuda::{family}::{name}"), body));
        }
    }
    for family in ["cohere2", "xlm-roberta"] {
        let body =
            move |device| p13_any_number_of_ranks_gives_the_loss_and_gradient_of_one(Fixture::open(family, device));
        let name = format!("cpu::{family}::p13_any_number_of_ranks_gives_the_loss_and_gradient_of_one");
        trials.push(common::on_cpu(name, body));
    }
    for family in all.iter().copied() {
        let device = Cpu::native();
        let name = format!("cpu_bf16::{family}::losses_and_every_gradient");
        trials.push(common::trial(name, device.is_some(), move || {
            losses_and_every_gradient(Fixture::open(family, Arc::new(device.expect("needs AVX-512 BF16"))))
        }));
    }
    common::run(trials)
}
