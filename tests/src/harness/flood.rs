//! Does one thing over and over on other threads, until it is dropped.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

pub struct Flood {
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Flood {
    pub fn start(threads: usize, action: impl Fn() + Clone + Send + 'static) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let spawn = |_| {
            let (is_over, action) = (Arc::clone(&is_over), action.clone());
            thread::spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    action();
                }
            })
        };
        Self { threads: (0..threads).map(spawn).collect(), is_over }
    }
}

impl Drop for Flood {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        for flood in self.threads.drain(..) {
            assert!(flood.join().is_ok() || thread::panicking());
        }
    }
}
