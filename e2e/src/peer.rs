//! qemu-storage-daemon as the benchmarks run it.

use std::os::unix::net::UnixStream;
use std::process::Command;

use bulkhead_chaos::local_process::LocalProcess;

use crate::backend::Site;

/// Starts the daemon on the site's image and the site's socket.
pub fn start(site: &Site, format: &str, aio: &str) -> LocalProcess {
    let (image, socket) = (site.image.display(), site.socket.display());
    let blockdev = match format {
        "raw" => format!("driver=file,filename={image},aio={aio}"),
        _ => format!("driver={format},file.driver=file,file.filename={image},file.aio={aio}"),
    };
    let export =
        "type=vhost-user-blk,id=export,node-name=disk,iothread=io,writable=on,addr.type=unix";
    let mut daemon = Command::new(crate::engine::QSD);
    daemon.args([
        "--object",
        "iothread,id=io",
        "--blockdev",
        &format!("node-name=disk,{blockdev}"),
    ]);
    daemon.args(["--export", &format!("{export},addr.path={socket}")]);
    LocalProcess::start(&mut daemon, || UnixStream::connect(&site.socket).is_ok()).unwrap()
}
