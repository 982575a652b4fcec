//! What the tests of kernels, parity and ranks share. They have their own harness, so that a missing card shows as ignored.

use kern_train::backend::{Choice, Device, has_card};
use libtest_mimic::{Arguments, Trial};

/// A test that shows as ignored unless it is possible here.
pub fn trial(name: String, is_possible: bool, test: impl FnOnce() + Send + 'static) -> Trial {
    let test = || {
        test();
        Ok(())
    };
    Trial::test(name, test).with_ignored_flag(!is_possible)
}

pub fn on_card(name: String, test: impl FnOnce(Device) + Send + 'static) -> Trial {
    // Loading the kernels takes a simulator longer than most tests do.
    thread_local!(static CARD: Device = Choice::Cuda(0).open().unwrap());
    trial(name, has_card(), || test(CARD.with(Device::clone)))
}

pub fn on_cpu(name: String, test: impl FnOnce(Device) + Send + 'static) -> Trial {
    trial(name, true, || test(Choice::Cpu.open().unwrap()))
}

pub fn run(trials: Vec<Trial>) -> ! {
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

/// ‖actual − expected‖ / ‖expected‖, which is NaN if either holds one.
pub fn error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| f64::from(x).powi(2)).sum::<f64>();
    let difference = squares(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
    if difference == 0.0 { 0.0 } else { (difference / squares(&mut expected.iter().copied())).sqrt() }
}
