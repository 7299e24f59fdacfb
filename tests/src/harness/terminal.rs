//! Runs a program in a pseudo-terminal, and renders the screen that a user would see.

use std::{
    fs::File,
    io::{Read, Write},
    process::{Child, Command},
    sync::{Arc, Mutex},
    thread,
};

use nix::pty::{self, Winsize};

use super::wait_for;

pub struct Terminal {
    pub process: Child,
    keyboard: File,
    parser: Arc<Mutex<vt100::Parser>>,
}

impl Terminal {
    pub fn run(mut command: Command, columns: u16, rows: u16) -> Self {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        let pty::OpenptyResult { master, slave } = pty::openpty(&size, None).unwrap();
        let process = command.stdin(slave.try_clone().unwrap()).stdout(slave).spawn().unwrap();
        let (keyboard, parser) = (
            File::from(master),
            Arc::new(Mutex::new(vt100::Parser::new(rows.max(24), columns.max(80), 0))),
        );
        let (mut display, shared) = (keyboard.try_clone().unwrap(), Arc::clone(&parser));
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = display.read(&mut buffer) {
                shared.lock().unwrap().process(&buffer[..count]);
            }
        });
        Self { process, keyboard, parser }
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until the screen's lines pass a test, and returns them.
    #[track_caller]
    pub fn expect(&self, what: &str, holds: impl Fn(&[String]) -> bool) -> Vec<String> {
        wait_for(what, || {
            let lines: Vec<_> = self.parser.lock().unwrap().screen().rows(0, u16::MAX).collect();
            if holds(&lines) { Ok(lines) } else { Err(lines) }
        })
    }
}
