//! The daemon's own certificate authority, which vouches for the daemon and for tenants.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use bulkhead_client::SERVER_NAME;
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use sha2::{Digest, Sha256};

/// The file that has the authority's certificate, followed by its key.
pub const AUTHORITY_FILE: &str = "authority.pem";
const KEY_START: &str = "-----BEGIN PRIVATE KEY-----";

/// Why the authority cannot be loaded, or cannot sign.
#[derive(Debug, thiserror::Error)]
pub enum PkiError {
    #[error(
        "{AUTHORITY_FILE} is damaged; restore it, or remove it and issue all credentials again"
    )]
    Damaged,
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot keep {AUTHORITY_FILE}")]
    Io(#[from] io::Error),
}

/// The certificate authority, with its signing key.
pub struct Authority {
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

fn parameters(common_name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters
}

impl Authority {
    /// Identifies the state directory in a repository that several hosts share.
    pub fn host_id(&self) -> String {
        format!("{:.32x}", Sha256::digest(&self.certificate))
    }

    pub fn load_or_create(dir: &Path) -> Result<Self, PkiError> {
        let mut own = parameters("Bulkhead authority");
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let path = dir.join(AUTHORITY_FILE);
        if !path.try_exists()? {
            let key = KeyPair::generate()?;
            let staged = path.with_extension("new");
            let mut file = File::create(&staged)?;
            file.write_all((own.self_signed(&key)?.pem() + &key.serialize_pem()).as_bytes())?;
            file.sync_all()
                .and_then(|()| fs::rename(staged, &path))
                .and_then(|()| File::open(dir)?.sync_all())?;
        }
        let pem = fs::read_to_string(path)?;
        let (certificate, key) = pem.split_at(pem.find(KEY_START).ok_or(PkiError::Damaged)?);
        Ok(Self {
            certificate: certificate.into(),
            issuer: Issuer::new(own, KeyPair::from_pem(key).map_err(|_| PkiError::Damaged)?),
        })
    }

    fn sign(
        &self,
        mut parameters: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<(Certificate, KeyPair), PkiError> {
        // Each certificate is for either a client or a server, so that a tenant cannot pose as the daemon.
        parameters.extended_key_usages = vec![purpose];
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok((parameters.signed_by(&key, &self.issuer)?, key))
    }

    pub fn issue_for_server(
        &self,
        address: std::net::IpAddr,
    ) -> Result<(Certificate, KeyPair), PkiError> {
        let names =
            CertificateParams::new([SERVER_NAME.into(), "localhost".into(), address.to_string()])?
                .subject_alt_names;
        let mut server = parameters(SERVER_NAME);
        server.subject_alt_names = names;
        self.sign(server, ExtendedKeyUsagePurpose::ServerAuth)
    }

    pub fn issue_for_tenant(
        &self,
        namespace: &str,
        valid_for: Duration,
    ) -> Result<(Certificate, KeyPair), PkiError> {
        let mut tenant = parameters(namespace);
        tenant.not_after = (SystemTime::now() + valid_for).into();
        self.sign(tenant, ExtendedKeyUsagePurpose::ClientAuth)
    }
}

/// Returns the name of the Credential object for a certificate, and the certificate's SHA-256.
pub fn fingerprint(certificate: &[u8]) -> (String, String) {
    let digest = Sha256::digest(certificate);
    (format!("{digest:.12x}"), format!("{digest:x}"))
}
