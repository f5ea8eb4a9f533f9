pub const FACTOR: f32 = 3.0;
