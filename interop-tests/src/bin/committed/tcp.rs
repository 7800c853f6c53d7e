//! The service on TCP. A message has its length in front, and its ack is its position. Each end
//! writes all that it has at once, and goes on reading meanwhile.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use crate::{Disk, GROUP, Result};

const BUFFER: usize = 256 << 10;

type Waiting = Rc<RefCell<VecDeque<oneshot::Sender<u64>>>>;

pub async fn serve(address: SocketAddr, mut disk: Disk) -> Result<()> {
    let listener = TcpListener::bind(address).await?;
    println!("listening");
    let (stream, _) = listener.accept().await?;
    stream.set_nodelay(true)?;
    let (reader, mut writer) = stream.into_split();
    let (arrived, mut messages) = mpsc::channel(GROUP);
    spawn_local(read_messages(reader, arrived));
    let (mut group, mut acks) = (Vec::new(), Vec::new());
    while messages.recv_many(&mut group, GROUP).await > 0 {
        acks.clear();
        acks.extend(group.drain(..).flat_map(|message| disk.append(&message).to_be_bytes()));
        disk.sync().await?;
        writer.write_all(&acks).await?;
    }
    Ok(())
}

/// A message shares the buffer that it was read into.
async fn read_messages(mut reader: OwnedReadHalf, arrived: mpsc::Sender<Bytes>) -> Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        while let Some(len) = buffer.first_chunk().map(|&len| u32::from_be_bytes(len) as usize)
            && buffer.len() >= 4 + len
        {
            buffer.advance(4);
            arrived.send(buffer.split_to(len).freeze()).await?;
        }
        if buffer.capacity() - buffer.len() < BUFFER / 4 {
            buffer.reserve(4 * BUFFER);
        }
        if reader.read_buf(&mut buffer).await? == 0 {
            return Ok(());
        }
    }
}

pub async fn connect(address: SocketAddr) -> Result<impl AsyncFn(Vec<u8>) -> Result<u64>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let (reader, writer) = stream.into_split();
    let ((outbox, messages), waiting) = (mpsc::unbounded_channel(), Waiting::default());
    spawn_local(write_messages(writer, messages));
    spawn_local(read_acks(reader, waiting.clone()));
    Ok(async move |bytes: Vec<u8>| {
        let (acked, position) = oneshot::channel();
        waiting.borrow_mut().push_back(acked);
        outbox.send(bytes)?;
        Ok(position.await?)
    })
}

/// Small messages are gathered, and large ones written from where they lie.
async fn write_messages(
    writer: OwnedWriteHalf,
    mut messages: mpsc::UnboundedReceiver<Vec<u8>>,
) -> Result<()> {
    let (mut writer, mut group) = (BufWriter::with_capacity(64 << 10, writer), Vec::new());
    while messages.recv_many(&mut group, GROUP).await > 0 {
        for message in group.drain(..) {
            let len = (message.len() as u32).to_be_bytes();
            writer.write_all_buf(&mut Buf::chain(&len[..], &message[..])).await?;
        }
        writer.flush().await?;
    }
    Ok(())
}

async fn read_acks(reader: OwnedReadHalf, waiting: Waiting) -> Result<()> {
    let mut reader = BufReader::new(reader);
    loop {
        let position = reader.read_u64().await?;
        let oldest = waiting.borrow_mut().pop_front().ok_or("an ack is for no message")?;
        oldest.send(position).or(Err("its task has ended"))?;
    }
}
