use bulkhead_proto::{ImageSpec, Invalid};

use super::{Admission, Controller, check_file};
use crate::daemon::reconcile::{Next, Pass};

pub struct Images;

impl Controller for Images {
    fn admit(&self, admission: &Admission) -> Result<(), Invalid> {
        let spec: ImageSpec = admission.new.spec();
        let files = [("spec.kernel", &spec.kernel), ("spec.initrd", &spec.initrd)];
        let mut files = files.into_iter().filter(|(_, path)| !path.is_empty());
        files.try_for_each(|(field, path)| {
            check_file(field, path, |kind| kind.is_file(), "a regular file")
        })?;
        super::machine::check_cmdline(&spec.cmdline)
    }

    fn reconcile(&self, pass: &mut Pass) -> Next {
        pass.report(&pass.common("Ready", &[("Ready", Ok(()))]), &())?;
        Ok(None)
    }
}
