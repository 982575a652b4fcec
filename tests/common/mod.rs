//! What the kernel and parity tests share. They have their own harness, so that a missing card shows as ignored.

use kern_train::backend::{Choice, Device, has_card};
use libtest_mimic::{Arguments, Trial};

/// A test on the card, which is ignored where there is none.
pub fn on_card(name: String, test: impl FnOnce(Device) + Send + 'static) -> Trial {
    // Loading the kernels takes a simulator longer than most tests do.
    thread_local!(static CARD: Device = Choice::Cuda(0).open().unwrap());
    let run = move || {
        test(CARD.with(Device::clone));
        Ok(())
    };
    Trial::test(name, run).with_ignored_flag(!has_card())
}

pub fn on(choice: Choice, name: String, test: impl FnOnce(Device) + Send + 'static) -> Trial {
    Trial::test(name, move || {
        test(choice.open()?);
        Ok(())
    })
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
