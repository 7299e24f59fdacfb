//! `cgwarden top`

mod rows;
mod screen;

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use cgwarden_proto::admin::{ExplainRequest, UsageRequest, admin_client::AdminClient};
use ratatui::{
    DefaultTerminal,
    crossterm::{
        event::{self, Event},
        terminal,
    },
};
use tonic::transport::Channel;

use self::{
    rows::{COLUMNS, Row, Sort},
    screen::{Next, Screen},
};
use super::{
    client::{AdminSocket, refusal},
    explain,
    output::{Output, print_json, print_table},
};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Top {
    /// Only containers whose namespace/pod/container contains this
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// The first order
    #[arg(long, value_enum, default_value = "cpu")]
    sort: Sort,
    #[command(flatten)]
    socket: AdminSocket,
    #[command(flatten)]
    output: Output,
}

impl Top {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut client = self.socket.connect().await?;
        let first = client.measure(UsageRequest {}).await.map_err(refusal)?.into_inner();
        let mut screen = Screen::new(first, self.sort, self.filter);
        // A serial console has no size.
        let has_size =
            || terminal::window_size().is_ok_and(|size| size.rows > 0 && size.columns > 0);
        if io::stdout().is_terminal() && !self.output.is_json() && has_size() {
            let result = watch(&mut ratatui::try_init()?, &mut client, &mut screen).await;
            ratatui::restore();
            return Ok(result?);
        }
        tokio::time::sleep(INTERVAL).await;
        read(&mut client, &mut screen).await.map_err(refusal)?;
        if self.output.is_json() {
            return Ok(print_json(&screen.rows())?);
        }
        let framed = |first: String, middle: [String; 7], last: String| -> [String; 9] {
            let mut all = [first].into_iter().chain(middle).chain([last]);
            std::array::from_fn(|_| all.next().unwrap_or_default())
        };
        let header =
            framed("CONTAINER".into(), COLUMNS.map(|(title, ..)| title.into()), "STATE".into());
        let cells = |row: Row| framed(row.name(), row.cells().map(|(text, _)| text), row.state);
        Ok(print_table(
            header.each_ref().map(String::as_str),
            screen.rows().into_iter().map(cells),
        )?)
    }
}

async fn watch(
    terminal: &mut DefaultTerminal,
    client: &mut AdminClient<Channel>,
    screen: &mut Screen,
) -> io::Result<()> {
    let mut due = Instant::now() + INTERVAL;
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        let next = match event::poll(due.saturating_duration_since(Instant::now()))?
            .then(event::read)
            .transpose()?
        {
            Some(Event::Key(key)) => screen.press(key),
            Some(_) => Next::Draw,
            None => Next::Read,
        };
        match next {
            Next::Quit => return Ok(()),
            Next::Draw => {}
            Next::Read => {
                // The agent may be restarting. The connection comes back by itself.
                let read = tokio::time::timeout(INTERVAL * 5, read(client, screen)).await;
                screen.problem = read.map_or(Some("the agent does not answer".into()), |read| {
                    read.err().map(|status| refusal(status).to_string())
                });
                due = Instant::now() + INTERVAL;
            }
        }
    }
}

async fn read(client: &mut AdminClient<Channel>, screen: &mut Screen) -> Result<(), tonic::Status> {
    if let Some((id, text, _)) = &mut screen.explained {
        *text = explain::render(
            client.explain(ExplainRequest { target: id.clone() }).await?.get_ref(),
            false,
        );
    } else {
        screen.readings[0] = client.measure(UsageRequest {}).await?.into_inner();
        screen.readings.reverse();
    }
    Ok(())
}
