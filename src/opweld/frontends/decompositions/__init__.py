"""Operations that other frameworks have, said with opweld's ops: plain functions on values."""
