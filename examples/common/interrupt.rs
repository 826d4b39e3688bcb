//! Ctrl-C and SIGTERM as a request to save and stop.

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

/// What a shell reports for a program that Ctrl-C ended.
pub const STATUS: u8 = 130;

/// `timeout` and some launchers send their one signal twice.
const ECHO: Duration = Duration::from_secs(2);

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn requested() -> bool {
    REQUESTED.load(Relaxed)
}

/// From here on, a signal only asks the run to stop. A later one ends it at once.
pub fn listen() -> Result<()> {
    let signalled = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, REQUESTED.clone())?;
        signal_hook::flag::register(signal, signalled.clone())?;
    }
    let wait = move |pause: Duration| {
        while !signalled.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(50));
        }
        std::thread::sleep(pause);
        signalled.store(false, Relaxed);
    };
    std::thread::spawn(move || {
        wait(ECHO);
        wait(Duration::ZERO);
        eprintln!("stopped at once; the steps since the last checkpoint may not be saved");
        std::process::exit(STATUS.into());
    });
    Ok(())
}
